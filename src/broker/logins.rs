//! The ways in which a session's client can prove who it is. Each returns the principal that the proof gives, and the
//! front end then calls [`ClientSession::set_principal`].

use abreast_net::Refusal;
use abreast_net::scram::{Challenge, Mechanism};

use super::ClientSession;
use crate::access::{Principal, TokenVerifier};

impl ClientSession {
    /// Answers the client's first SCRAM message. Without a `mechanism`, the strongest that the user has is chosen.
    pub fn begin_scram(&self, mechanism: Option<Mechanism>, message: &[u8]) -> Result<Challenge, Refusal> {
        self.broker.shared.logins.begin_scram(&self.image(), mechanism, message)
    }

    /// Checks the client's second SCRAM message. Also returns the last message to send to the client.
    pub async fn finish_scram(&self, challenge: &Challenge, proof: &[u8]) -> Result<(Principal, String), Refusal> {
        self.broker.shared.logins.finish_scram(&self.image(), &self.principal(), challenge, proof).await
    }

    pub async fn check_password(&self, user: &str, password: &str) -> Result<Principal, Refusal> {
        self.broker.shared.logins.with_password(&self.image(), &self.principal(), user, password).await
    }

    pub async fn check_token(&self, verifier: &TokenVerifier, token: &str) -> Result<Principal, Refusal> {
        self.broker.shared.logins.with_token(verifier, &self.principal(), token).await
    }
}
