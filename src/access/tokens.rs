//! Verifies the signed JWTs with which clients log in by OAUTHBEARER.

use std::time::{Duration, SystemTime};

use abreast_config::ListenerSettings;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::{Map, Value};

use super::jwks::IssuerKeys;
use crate::metadata::check_user_name;

/// A token that names no key is tried with at most this many of the issuer's keys.
const MAX_KEYS_TRIED: usize = 8;
/// In Unix seconds. A later expiry counts as this one, which is in the year 2286.
const LATEST_EXPIRY: f64 = 1e10;

/// What one listener requires of a token. It owns the issuer's keys.
pub struct TokenVerifier {
    keys: IssuerKeys,
    /// All but the algorithm, which each token names.
    validation: Validation,
    user_claim: String,
}

/// Only fixed texts are shown, because a library's message may quote the token.
fn reason(error: &jsonwebtoken::errors::Error) -> String {
    match error.kind() {
        ErrorKind::ExpiredSignature => "the token has expired".into(),
        ErrorKind::ImmatureSignature => "the token is not valid yet".into(),
        ErrorKind::InvalidIssuer => "the token's iss is not sasl.oauthbearer.expected.issuer".into(),
        ErrorKind::InvalidAudience => "the token's aud has none of sasl.oauthbearer.expected.audience".into(),
        ErrorKind::MissingRequiredClaim(claim) => format!("the token has no {claim}"),
        _ => "the token is not a JWT that the issuer has signed".into(),
    }
}

impl TokenVerifier {
    /// `None` if the settings do not name an issuer, its keys and an audience.
    pub fn new(settings: &ListenerSettings) -> Option<TokenVerifier> {
        let mut validation = Validation::default();
        validation.set_issuer(&[settings.issuer.as_ref()?]);
        validation.set_audience(&settings.audiences.as_ref()?.0);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        validation.leeway = settings.clock_skew_seconds;
        let keys = IssuerKeys::new(settings.jwks.clone()?, settings.jwks_refresh);
        Some(TokenVerifier { keys, validation, user_claim: settings.user_claim.clone() })
    }

    /// Fails if the node has never been able to read the issuer's keys.
    pub(super) async fn load_keys(&self) -> Result<(), &'static str> {
        self.keys.load().await
    }

    /// Returns the token's user and the time after which the token is no longer accepted. The error says what is wrong
    /// with the token.
    pub(super) async fn verify(&self, token: &str) -> Result<(String, SystemTime), String> {
        let header = jsonwebtoken::decode_header(token).map_err(|error| reason(&error))?;
        let mut validation = self.validation.clone();
        // The library refuses an algorithm that does not suit the key, and no key here is a shared secret.
        validation.algorithms = vec![header.alg];
        let decode =
            |key: &Jwk| jsonwebtoken::decode::<Map<String, Value>>(token, &DecodingKey::from_jwk(key)?, &validation);
        let keys = self.keys.find(header.kid.as_deref()).await?;
        let outcomes = keys.iter().take(MAX_KEYS_TRIED).map(decode);
        let outcome = outcomes.reduce(|first, next| first.or_else(|error| next.map_err(|_| error)));
        let claims = outcome.ok_or("the issuer has no key")?.map_err(|error| reason(&error))?.claims;

        let user = claims.get(&self.user_claim).and_then(Value::as_str);
        let user = user.ok_or_else(|| format!("the token has no text in its claim {:?}", self.user_claim))?;
        check_user_name(user)?;
        let expiry = claims.get("exp").and_then(Value::as_f64).ok_or("the token has no exp")?;
        let accepted_until = Duration::from_secs_f64(expiry.clamp(0.0, LATEST_EXPIRY) + validation.leeway as f64);
        Ok((user.to_owned(), SystemTime::UNIX_EPOCH + accepted_until))
    }
}
