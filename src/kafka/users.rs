//! DescribeClientQuotas, DescribeUserScramCredentials and AlterUserScramCredentials.

use std::collections::BTreeMap;

use crate::controller::AdminChange;
use abreast_net::access::Operation;
use abreast_net::scram::{Mechanism, Verifier};
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsResponse, DescribeClientQuotasResponse, DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, WAIT_MILLIS};
use super::requests::{AlterUserScramCredentials, DescribeClientQuotas, DescribeUserScramCredentials, NewPassword};
use crate::access::ResourceRef;

fn number(mechanism: Mechanism) -> i8 {
    match mechanism {
        Mechanism::Sha256 => 1,
        Mechanism::Sha512 => 2,
    }
}

fn mechanism(wanted: i8) -> Result<Mechanism, Refusal> {
    let unknown = || Refusal::new(ErrorCode::UnsupportedSaslMechanism, "there is no such SCRAM mechanism");
    Mechanism::BOTH.into_iter().find(|&mechanism| number(mechanism) == wanted).ok_or_else(unknown)
}

fn verifier(new: &NewPassword) -> Result<Verifier, Refusal> {
    Ok(Verifier::from_salted(mechanism(new.mechanism)?, convert::non_negative(new.iterations), &new.salt, &new.salted))
}

impl Connection {
    /// There are none, but `kafka-configs` asks before it shows a user.
    pub(super) fn describe_quotas(&self, _: DescribeClientQuotas) -> DescribeClientQuotasResponse {
        let allowed = self.session.check(Operation::DescribeConfigs, ResourceRef::Cluster);
        DescribeClientQuotasResponse::default()
            .with_error_code(convert::code(&allowed))
            .with_error_message(convert::message(&allowed))
            .with_entries(allowed.is_ok().then(Vec::new))
    }

    pub(super) fn describe_users(&self, request: DescribeUserScramCredentials) -> DescribeUserScramCredentialsResponse {
        let listed = self.session.describe_cluster();
        let response = DescribeUserScramCredentialsResponse::default()
            .with_error_code(convert::code(&listed))
            .with_error_message(convert::message(&listed));
        let Ok(image) = listed else { return response };
        let names: Vec<StrBytes> = match request.users.filter(|users| !users.is_empty()) {
            Some(users) => users.into_iter().map(|user| user.name).collect(),
            None => image.users.names().map(convert::text).collect(),
        };
        let results = convert::once_each(names, Clone::clone).into_iter().map(|(name, unique)| {
            let found = match unique {
                Ok(()) => Some(image.users.get(&name))
                    .filter(|verifiers| !verifiers.is_empty())
                    .ok_or(Refusal::new(ErrorCode::ResourceNotFound, "there is no such user")),
                Err(refusal) => Err(Refusal::new(ErrorCode::DuplicateResource, refusal.message)),
            };
            let passwords =
                found.iter().flat_map(|&passwords| passwords).map(|&Verifier { mechanism, iterations, .. }| {
                    CredentialInfo::default().with_mechanism(number(mechanism)).with_iterations(iterations as i32)
                });
            DescribeUserScramCredentialsResult::default()
                .with_user(name)
                .with_error_code(convert::code(&found))
                .with_error_message(convert::message(&found))
                .with_credential_infos(passwords.collect())
        });
        response.with_results(results.collect())
    }

    pub(super) async fn alter_users(&self, request: AlterUserScramCredentials) -> AlterUserScramCredentialsResponse {
        let mut by_user = BTreeMap::<&StrBytes, (Vec<&NewPassword>, Vec<i8>)>::new();
        request.set.iter().for_each(|new| by_user.entry(&new.name).or_default().0.push(new));
        request.delete.iter().for_each(|old| by_user.entry(&old.name).or_default().1.push(old.mechanism));
        let alter = async |(name, (set, delete)): (&StrBytes, (Vec<&NewPassword>, Vec<i8>))| {
            let altering = async {
                self.session.check(Operation::Alter, ResourceRef::Cluster)?;
                if set.len() + delete.len() > Mechanism::BOTH.len() {
                    return Err(Refusal::new(
                        ErrorCode::DuplicateResource,
                        "the request names a password more than once",
                    ));
                }
                let set = set.into_iter().map(verifier).collect::<Result<_, _>>()?;
                let delete = delete.into_iter().map(mechanism).collect::<Result<_, _>>()?;
                self.change(AdminChange::AlterUser { name: name.to_string(), set, delete }, WAIT_MILLIS, false).await
            };
            let outcome = altering.await;
            let result = AlterUserScramCredentialsResult::default().with_user(name.clone());
            result.with_error_code(convert::code(&outcome)).with_error_message(convert::message(&outcome))
        };
        AlterUserScramCredentialsResponse::default().with_results(join_all(by_user.into_iter().map(alter)).await)
    }
}
