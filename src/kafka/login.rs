//! SaslHandshake and SaslAuthenticate. A connection logs in at most once, and only ApiVersions may come before the
//! login.

use abreast_net::scram::{Challenge, Mechanism};
use abreast_net::{ErrorCode, Refusal};
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

use super::connection::{Connection, ConnectionError, EncodedResponse};
use super::convert;
use super::requests::{Request, SaslAuthenticate, SaslHandshake};

/// How far a connection's SASL exchange has come.
#[derive(Default)]
enum SaslState {
    /// The client may still start a login.
    #[default]
    Initial,
    /// The handshake has chosen a mechanism, and SCRAM's first message comes next.
    MechanismChosen(Mechanism),
    /// The node has sent its challenge, and the client's proof comes next.
    Challenged(Box<Challenge>),
    /// The client has logged in, or has sent another request and so can no longer log in.
    Complete,
    Failed,
}

/// The SASL state of one connection.
#[derive(Default)]
pub(super) struct Login {
    state: SaslState,
    /// After version 0 of the handshake, SCRAM's messages come with a length prefix but no request header.
    uses_raw_messages: bool,
}

impl Login {
    fn is_in_progress(&self) -> bool {
        matches!(self.state, SaslState::MechanismChosen(_) | SaslState::Challenged(_))
    }

    /// Whether the next frame is a raw SCRAM message and not a Kafka request.
    pub fn expects_raw_message(&self) -> bool {
        self.uses_raw_messages && self.is_in_progress()
    }
}

fn illegal_state() -> Refusal {
    Refusal::new(
        ErrorCode::IllegalSaslState,
        "a client logs in only once, before other requests, and starts with SaslHandshake",
    )
}

impl Connection {
    /// Fails, which closes the connection, if the client may not send `request` at this point of its login.
    pub(super) fn check_login_state(&self, request: &Request) -> Result<(), ConnectionError> {
        let mut login = self.login.borrow_mut();
        match request {
            _ if matches!(login.state, SaslState::Failed) => {
                Err(ConnectionError::Refused("the client's login failed".into()))
            }
            Request::ApiVersions(_) | Request::SaslHandshake(_) | Request::SaslAuthenticate(_) => Ok(()),
            _ if login.is_in_progress() => Err(ConnectionError::Refused("the client did not finish logging in".into())),
            _ => {
                login.state = SaslState::Complete;
                self.session.check_authenticated().map_err(|refusal| ConnectionError::Refused(refusal.message))
            }
        }
    }

    pub(super) fn sasl_handshake(&self, version: i16, request: SaslHandshake) -> SaslHandshakeResponse {
        let mut login = self.login.borrow_mut();
        let response = SaslHandshakeResponse::default();
        if !matches!(login.state, SaslState::Initial) {
            return response.with_error_code(ErrorCode::IllegalSaslState.number());
        }
        let chosen = Mechanism::BOTH.into_iter().find(|mechanism| mechanism.name() == &*request.mechanism);
        *login = Login {
            state: chosen.map_or(SaslState::Failed, SaslState::MechanismChosen),
            uses_raw_messages: version == 0,
        };
        response
            .with_error_code(chosen.map_or(ErrorCode::UnsupportedSaslMechanism.number(), |_| 0))
            .with_mechanisms(Mechanism::BOTH.map(|mechanism| mechanism.name().into()).into())
    }

    /// Takes one SCRAM message from the client, and returns the reply.
    async fn scram_step(&self, message: &[u8]) -> Result<String, Refusal> {
        let state = std::mem::replace(&mut self.login.borrow_mut().state, SaslState::Failed);
        let (state, reply) = match state {
            SaslState::MechanismChosen(mechanism) => {
                let challenge = self.session.begin_login(Some(mechanism), message)?;
                let reply = challenge.message.clone();
                (SaslState::Challenged(Box::new(challenge)), Ok(reply))
            }
            SaslState::Challenged(challenge) => {
                let reply = self.session.finish_login(&challenge, message).await?;
                self.permit.mark_authenticated();
                (SaslState::Complete, Ok(reply))
            }
            other => (other, Err(illegal_state())),
        };
        self.login.borrow_mut().state = state;
        reply
    }

    pub(super) async fn sasl_authenticate(&self, request: SaslAuthenticate) -> SaslAuthenticateResponse {
        let outcome = self.scram_step(&request.auth_bytes).await;
        SaslAuthenticateResponse::default()
            .with_error_code(convert::error_code(&outcome))
            .with_error_message(convert::error_message(&outcome))
            .with_auth_bytes(outcome.unwrap_or_default().into())
    }

    pub(super) async fn handle_raw_sasl_message(&self, message: BytesMut) -> EncodedResponse {
        let reply = self.scram_step(&message).await.map_err(|refusal| ConnectionError::Refused(refusal.message))?;
        Ok(vec![Bytes::copy_from_slice(&(reply.len() as u32).to_be_bytes()), reply.into()])
    }
}
