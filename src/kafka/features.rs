//! The features in ApiVersions, and UpdateFeatures.
//!
//! Abreast has one feature level, which Kafka's tools see as `abreast.version`. Kafka's own features follow from it.

use std::ops::RangeInclusive;

use abreast_net::access::Operation;
use abreast_net::level::check_raise;
use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{ApiVersionsResponse, UpdateFeaturesResponse};

use super::connection::Connection;
use super::convert;
use super::requests::{FeatureUpdate, UpdateFeatures};
use crate::access::ResourceRef;
use crate::metadata::{FeatureLevel, Image, quoted};

const OWN_FEATURE: &str = "abreast.version";
/// Before this version of ApiVersions, a client cannot read a supported feature whose lowest level is 0.
const FIRST_VERSION_WITH_LEVEL_0: i16 = 4;

/// Each feature, with its level at each of Abreast's feature levels. A level of 0 means that the feature is off.
const FEATURES: [(&str, [i16; FeatureLevel::HIGHEST.0 as usize]); 4] = [
    (OWN_FEATURE, [1, 2]),
    // Consoles take this for the release of Kafka, and choose their requests by it. These are 3.9-IV0 and 4.0-IV3.
    ("metadata.version", [21, 25]),
    // Clients choose the version of the transaction protocol by this.
    ("transaction.version", [0, 2]),
    ("group.version", [0, 1]),
];

/// A feature as a cluster has it.
struct Feature {
    name: &'static str,
    level: i16,
    supported: RangeInclusive<i16>,
}

fn features(image: &Image) -> impl Iterator<Item = Feature> {
    let index = usize::from(image.level.0.clamp(1, FeatureLevel::HIGHEST.0) - 1);
    FEATURES.into_iter().map(move |(name, levels)| {
        let [lowest, .., highest] = levels;
        Feature { name, level: levels[index], supported: lowest..=highest }
    })
}

pub(super) fn with_features(response: ApiVersionsResponse, version: i16, image: &Image) -> ApiVersionsResponse {
    let is_readable = |feature: &Feature| *feature.supported.start() > 0 || version >= FIRST_VERSION_WITH_LEVEL_0;
    let supported = features(image).filter(is_readable).map(|Feature { name, supported, .. }| {
        let key = SupportedFeatureKey::default().with_name(name.into());
        key.with_min_version(*supported.start()).with_max_version(*supported.end())
    });
    let finalized = features(image).filter(|feature| feature.level > 0).map(|Feature { name, level, .. }| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features_epoch(image.version as i64)
        .with_finalized_features(finalized.collect())
}

/// The feature level that the update asks for.
fn wanted_level(
    image: &Image,
    FeatureUpdate { feature, max_version_level, .. }: &FeatureUpdate,
) -> Result<FeatureLevel, Refusal> {
    let wanted = *max_version_level;
    let message = match features(image).find(|known| known.name == &**feature) {
        None if wanted == 0 => return Ok(image.level),
        None => format!("there is no feature {}", quoted(feature)),
        Some(Feature { level, .. }) if level == wanted => return Ok(image.level),
        Some(Feature { name: OWN_FEATURE, level, supported }) if level < wanted && supported.contains(&wanted) => {
            return Ok(FeatureLevel(wanted as u16));
        }
        Some(Feature { name: OWN_FEATURE, level, supported }) => {
            format!("{OWN_FEATURE} is {level}, and can only be raised, up to {}", supported.end())
        }
        Some(Feature { name, level, .. }) => format!("{name} is {level}, and changes only with {OWN_FEATURE}"),
    };
    Err(Refusal::new(ErrorCode::InvalidUpdateVersion, message))
}

impl Connection {
    async fn apply_feature_updates(&self, request: &UpdateFeatures) -> Result<(), Refusal> {
        self.session.check(Operation::Alter, ResourceRef::Cluster)?;
        let image = self.session.image();
        let mut levels = request.feature_updates.iter().map(|update| wanted_level(&image, update));
        let level = levels.try_fold(image.level, |highest, level| level.map(|level| level.max(highest)))?;
        if level == image.level {
            return Ok(());
        }
        // The controller checks this too, but a controller of the first release could not say what is wrong.
        let (_, releases) = self.session.releases().await?;
        check_raise(level, releases.iter().map(|(node, release)| (*node, release.as_ref())))?;
        if !request.validate_only {
            self.session.raise_level(level, convert::duration(request.timeout_ms)).await?;
        }
        Ok(())
    }

    /// As in Kafka, either all updates are made or none.
    pub(super) async fn update_features(&self, version: i16, request: UpdateFeatures) -> UpdateFeaturesResponse {
        let outcome = self.apply_feature_updates(&request).await;
        let results = request.feature_updates.into_iter().filter(|_| outcome.is_ok() && version < 2);
        let results = results.map(|update| UpdatableFeatureResult::default().with_feature(update.feature));
        UpdateFeaturesResponse::default()
            .with_results(results.collect())
            .with_error_code(convert::error_code(&outcome))
            .with_error_message(convert::error_message(&outcome))
    }
}
