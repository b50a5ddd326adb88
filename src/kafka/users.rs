//! DescribeUserScramCredentials and AlterUserScramCredentials.

use std::collections::BTreeMap;

use abreast_net::access::Operation;
use abreast_net::scram::{Mechanism, Verifier};
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{AlterUserScramCredentialsResponse, DescribeUserScramCredentialsResponse};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, DEFAULT_TIMEOUT_MS};
use super::requests::{AlterUserScramCredentials, DescribeUserScramCredentials, ScramCredentialUpsertion};
use crate::access::ResourceRef;
use crate::controller::AdminChange;

/// What one AlterUserScramCredentials request changes for one user.
#[derive(Default)]
struct UserChanges<'a> {
    upsertions: Vec<&'a ScramCredentialUpsertion>,
    /// The mechanisms whose credentials are deleted.
    deletions: Vec<i8>,
}

fn mechanism_number(mechanism: Mechanism) -> i8 {
    match mechanism {
        Mechanism::Sha256 => 1,
        Mechanism::Sha512 => 2,
    }
}

fn mechanism(number: i8) -> Result<Mechanism, Refusal> {
    let unknown = || Refusal::new(ErrorCode::UnsupportedSaslMechanism, "there is no such SCRAM mechanism");
    Mechanism::BOTH.into_iter().find(|&mechanism| mechanism_number(mechanism) == number).ok_or_else(unknown)
}

fn verifier(upsertion: &ScramCredentialUpsertion) -> Result<Verifier, Refusal> {
    Ok(Verifier::from_salted(
        mechanism(upsertion.mechanism)?,
        convert::non_negative(upsertion.iterations),
        &upsertion.salt,
        &upsertion.salted_password,
    ))
}

impl Connection {
    pub(super) fn describe_users(&self, request: DescribeUserScramCredentials) -> DescribeUserScramCredentialsResponse {
        let listed = self.session.describe_cluster();
        let response = DescribeUserScramCredentialsResponse::default()
            .with_error_code(convert::error_code(&listed))
            .with_error_message(convert::error_message(&listed));
        let Ok(image) = listed else { return response };
        let names: Vec<StrBytes> = match request.users.filter(|users| !users.is_empty()) {
            Some(users) => users.into_iter().map(|user| user.name).collect(),
            None => image.users.names().map(convert::text).collect(),
        };
        let results = convert::deduplicate(names, Clone::clone).into_iter().map(|(name, unique)| {
            let found = match unique {
                Ok(()) => Some(image.users.get(&name))
                    .filter(|verifiers| !verifiers.is_empty())
                    .ok_or(Refusal::new(ErrorCode::ResourceNotFound, "there is no such user")),
                Err(refusal) => Err(Refusal::new(ErrorCode::DuplicateResource, refusal.message)),
            };
            let credentials =
                found.iter().flat_map(|&verifiers| verifiers).map(|&Verifier { mechanism, iterations, .. }| {
                    CredentialInfo::default()
                        .with_mechanism(mechanism_number(mechanism))
                        .with_iterations(iterations as i32)
                });
            DescribeUserScramCredentialsResult::default()
                .with_user(name)
                .with_error_code(convert::error_code(&found))
                .with_error_message(convert::error_message(&found))
                .with_credential_infos(credentials.collect())
        });
        response.with_results(results.collect())
    }

    pub(super) async fn alter_users(&self, request: AlterUserScramCredentials) -> AlterUserScramCredentialsResponse {
        let mut by_user = BTreeMap::<&StrBytes, UserChanges>::new();
        request
            .upsertions
            .iter()
            .for_each(|upsertion| by_user.entry(&upsertion.name).or_default().upsertions.push(upsertion));
        request
            .deletions
            .iter()
            .for_each(|deletion| by_user.entry(&deletion.name).or_default().deletions.push(deletion.mechanism));
        let alter = async |(name, UserChanges { upsertions, deletions }): (&StrBytes, UserChanges<'_>)| {
            let altering = async {
                self.session.check(Operation::Alter, ResourceRef::Cluster)?;
                if upsertions.len() + deletions.len() > Mechanism::BOTH.len() {
                    return Err(Refusal::new(
                        ErrorCode::DuplicateResource,
                        "the request names a password more than once",
                    ));
                }
                let set = upsertions.into_iter().map(verifier).collect::<Result<_, _>>()?;
                let delete = deletions.into_iter().map(mechanism).collect::<Result<_, _>>()?;
                self.apply_change(
                    AdminChange::AlterUser { name: name.to_string(), set, delete },
                    DEFAULT_TIMEOUT_MS,
                    false,
                )
                .await
            };
            let outcome = altering.await;
            let result = AlterUserScramCredentialsResult::default().with_user(name.clone());
            result.with_error_code(convert::error_code(&outcome)).with_error_message(convert::error_message(&outcome))
        };
        AlterUserScramCredentialsResponse::default().with_results(join_all(by_user.into_iter().map(alter)).await)
    }
}
