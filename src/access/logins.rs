//! Logging clients in, with SCRAM, with a plain password, or with a token.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use abreast_net::scram::{Challenge, ClientFirst, Mechanism, is_same_password};
use abreast_net::{ErrorCode, Refusal};
use tokio::sync::Semaphore;
use tokio::time::sleep_until;

use super::authorizer::{check_has_metadata, unauthenticated};
use super::failed_logins::FailedLogins;
use super::principal::Identity;
use super::{Principal, TokenVerifier};
use crate::metadata::{Image, quoted};
use crate::metrics::Metrics;

/// Checking a plain password takes milliseconds, so it runs on other threads. This limits those threads.
const MAX_PASSWORD_CHECKS: usize = 2;

/// The code of a refusal that says nothing about the client's credentials.
pub const TRY_LOGIN_AGAIN: ErrorCode = ErrorCode::RequestTimedOut;

/// Why a login has failed.
struct Failure {
    /// For the node's log, which must never have a secret.
    logged: String,
    /// For the client, who must not learn whether a user exists.
    told: String,
}

/// Checks credentials, and owns the record of failed logins. A node has one, which all its threads share.
///
/// Each method takes the connection's principal, and returns the principal that the connection has after the login.
pub struct Logins {
    failed: FailedLogins,
    password_checks: Arc<Semaphore>,
    metrics: Arc<Metrics>,
}

/// `verified` is `None` for a wrong password.
fn password_outcome<T>(image: &Image, user: &str, verified: Option<T>) -> Result<(Identity, T), Failure> {
    if let Some((verified, serial)) = verified.zip(image.users.serial(user)) {
        return Ok((Identity::Password { user: user.into(), serial }, verified));
    }
    // An unknown name is not logged, because it may be a password that was typed in the wrong field.
    let name =
        if image.users.get(user).is_empty() { "an unknown user".into() } else { format!("user {}", quoted(user)) };
    Err(Failure { logged: format!("as {name} failed"), told: "the user or the password is wrong".into() })
}

impl Logins {
    pub fn new(metrics: Arc<Metrics>) -> Logins {
        Logins { failed: FailedLogins::new(), password_checks: Arc::new(Semaphore::new(MAX_PASSWORD_CHECKS)), metrics }
    }

    /// Answers the client's first SCRAM message. Without a `mechanism`, the strongest that the user has is chosen.
    pub fn begin_scram(
        &self,
        image: &Image,
        mechanism: Option<Mechanism>,
        message: &[u8],
    ) -> Result<Challenge, Refusal> {
        check_has_metadata(image)?;
        let greeting =
            ClientFirst::parse(message).ok_or_else(|| unauthenticated("the first message is not SCRAM's"))?;
        let verifier = image.users.verifier(&greeting.user, mechanism);
        Ok(greeting.challenge(verifier))
    }

    /// Checks the client's second SCRAM message. Also returns the last message to send to the client.
    pub async fn finish_scram(
        &self,
        image: &Image,
        client: &Principal,
        challenge: &Challenge,
        message: &[u8],
    ) -> Result<(Principal, String), Refusal> {
        let user = &challenge.greeting.user;
        // The password may have changed since the challenge.
        let is_current = image.users.get(user).contains(&challenge.verifier);
        self.attempt(client, async { password_outcome(image, user, challenge.verify(message).filter(|_| is_current)) })
            .await
    }

    /// For SASL PLAIN and HTTP, where the client sends the password itself.
    pub async fn with_password(
        &self,
        image: &Image,
        client: &Principal,
        user: &str,
        password: &str,
    ) -> Result<Principal, Refusal> {
        check_has_metadata(image)?;
        let configured = client.listener.settings.jaas_users.as_ref().and_then(|users| users.password_of(user));
        let is_configured = configured.is_some_and(|configured| is_same_password(configured, password));
        let verify = async {
            let (verifier, password) = (image.users.verifier(user, None), password.to_owned());
            let permit = self.password_checks.clone().acquire_owned().await;
            let checking = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                verifier.accepts(&password)
            });
            match checking.await.unwrap_or(false) {
                false if is_configured => Ok((Identity::Jaas { user: user.into() }, ())),
                is_right => password_outcome(image, user, is_right.then_some(())),
            }
        };
        Ok(self.attempt(client, verify).await?.0)
    }

    /// The login ends when the token expires.
    pub async fn with_token(
        &self,
        verifier: &TokenVerifier,
        client: &Principal,
        token: &str,
    ) -> Result<Principal, Refusal> {
        verifier.load_keys().await.map_err(|reason| Refusal::new(TRY_LOGIN_AGAIN, reason))?;
        let verify = async {
            let failure = |reason| Failure { logged: format!("with a token failed: {reason}"), told: reason };
            let (user, expires): (String, SystemTime) = verifier.verify(token).await.map_err(failure)?;
            Ok((Identity::Token { user: user.into() }, expires))
        };
        let (principal, expires) = self.attempt(client, verify).await?;
        Ok(Principal { token_expires: Some(expires), ..principal })
    }

    fn check_not_overloaded(&self, address: IpAddr) -> Result<(), Refusal> {
        if self.failed.is_overloaded(Instant::now(), address) {
            self.metrics.failed_logins.inc();
            return Err(Refusal::new(
                TRY_LOGIN_AGAIN,
                format!("too many logins from {address} are failing at once; try again"),
            ));
        }
        Ok(())
    }

    /// Gives the verdict of `verify` when the client's address has its turn.
    async fn attempt<T>(
        &self,
        client: &Principal,
        verify: impl Future<Output = Result<(Identity, T), Failure>>,
    ) -> Result<(Principal, T), Refusal> {
        let address = client.address;
        self.check_not_overloaded(address)?;
        let outcome = verify.await;
        // Other logins may have failed in the meantime. The refusal is the same for right and wrong credentials.
        self.check_not_overloaded(address)?;
        match outcome {
            Ok((identity, verified)) => {
                let now = Instant::now();
                if let Some(turn) = self.failed.next_turn(now, address) {
                    sleep_until(turn.into()).await;
                }
                Ok((Principal { identity, connected_at: now, token_expires: None, ..client.clone() }, verified))
            }
            Err(Failure { logged, told }) => {
                self.metrics.failed_logins.inc();
                tracing::warn!(client = %address, "a login from {address} {logged}");
                sleep_until(self.failed.record(Instant::now(), address).into()).await;
                Err(unauthenticated(told))
            }
        }
    }
}
