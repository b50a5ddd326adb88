//! SaslHandshake and SaslAuthenticate. A connection logs in at most once, before it asks for anything but versions.

use abreast_net::scram::{Challenge, Mechanism};
use abreast_net::{ErrorCode, Refusal};
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

use super::connection::{Connection, Hangup, Response};
use super::convert;
use super::requests::{Request, SaslAuthenticate, SaslHandshake};

#[derive(Default)]
enum Stage {
    #[default]
    Open,
    Chosen(Mechanism),
    Challenged(Box<Challenge>),
    Over,
    Failed,
}

#[derive(Default)]
pub(super) struct Login {
    stage: Stage,
    /// After version 0 of the handshake, SCRAM's messages come with no header.
    is_bare: bool,
}

impl Login {
    fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Chosen(_) | Stage::Challenged(_))
    }

    pub fn is_unframed(&self) -> bool {
        self.is_bare && self.is_under_way()
    }
}

fn out_of_turn() -> Refusal {
    Refusal::new(ErrorCode::IllegalSaslState, "logging in comes first, once, and begins with SaslHandshake")
}

impl Connection {
    /// Ends the connection of a client that asks for more than it has shown the right to ask.
    pub(super) fn check_turn(&self, request: &Request) -> Result<(), Hangup> {
        let mut login = self.login.borrow_mut();
        match request {
            _ if matches!(login.stage, Stage::Failed) => Err(Hangup::Refused("its login failed".into())),
            Request::ApiVersions(_) | Request::SaslHandshake(_) | Request::SaslAuthenticate(_) => Ok(()),
            _ if login.is_under_way() => Err(Hangup::Refused("it did not finish logging in".into())),
            _ => {
                login.stage = Stage::Over;
                self.session.check_authenticated().map_err(|refusal| Hangup::Refused(refusal.message))
            }
        }
    }

    pub(super) fn begin_login(&self, version: i16, request: SaslHandshake) -> SaslHandshakeResponse {
        let (mut login, response) = (self.login.borrow_mut(), SaslHandshakeResponse::default());
        if !matches!(login.stage, Stage::Open) {
            return response.with_error_code(ErrorCode::IllegalSaslState.number());
        }
        let chosen = Mechanism::BOTH.into_iter().find(|mechanism| mechanism.name() == &*request.mechanism);
        *login = Login { stage: chosen.map_or(Stage::Failed, Stage::Chosen), is_bare: version == 0 };
        response
            .with_error_code(chosen.map_or(ErrorCode::UnsupportedSaslMechanism.number(), |_| 0))
            .with_mechanisms(Mechanism::BOTH.map(|mechanism| mechanism.name().into()).into())
    }

    async fn step(&self, message: &[u8]) -> Result<String, Refusal> {
        let stage = std::mem::replace(&mut self.login.borrow_mut().stage, Stage::Failed);
        let (stage, reply) = match stage {
            Stage::Chosen(mechanism) => {
                let challenge = self.session.begin_login(Some(mechanism), message)?;
                let reply = challenge.message.clone();
                (Stage::Challenged(Box::new(challenge)), Ok(reply))
            }
            Stage::Challenged(challenge) => {
                let reply = self.session.finish_login(&challenge, message).await?;
                self.permit.mark_authenticated();
                (Stage::Over, Ok(reply))
            }
            other => (other, Err(out_of_turn())),
        };
        self.login.borrow_mut().stage = stage;
        reply
    }

    pub(super) async fn log_in(&self, request: SaslAuthenticate) -> SaslAuthenticateResponse {
        let outcome = self.step(&request.message).await;
        SaslAuthenticateResponse::default()
            .with_error_code(convert::code(&outcome))
            .with_error_message(convert::message(&outcome))
            .with_auth_bytes(outcome.unwrap_or_default().into())
    }

    pub(super) async fn log_in_unframed(&self, message: BytesMut) -> Response {
        let reply = self.step(&message).await.map_err(|refusal| Hangup::Refused(refusal.message))?;
        Ok(vec![Bytes::copy_from_slice(&(reply.len() as u32).to_be_bytes()), reply.into()])
    }
}
