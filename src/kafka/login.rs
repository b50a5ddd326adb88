//! SaslHandshake and SaslAuthenticate. Only ApiVersions may come before a connection's first login. A client that has
//! logged in may later log in again, as the same user and in the same way.

use std::time::{Duration, SystemTime};

use abreast_config::SaslMechanism;
use abreast_net::scram::{Challenge, Mechanism};
use abreast_net::{ErrorCode, Refusal};
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

use super::connection::{Connection, ConnectionError, EncodedResponse};
use super::convert;
use super::requests::{Request, SaslAuthenticate, SaslHandshake};
use crate::access::{Principal, TRY_LOGIN_AGAIN};

/// No login lasts longer, whatever `connections.max.reauth.ms` says.
const MAX_SESSION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// How far a connection's SASL exchange has come.
#[derive(Default)]
enum SaslState {
    /// The client may still start its first login.
    #[default]
    Initial,
    /// The handshake has chosen a mechanism, and that mechanism's first message comes next.
    MechanismChosen(SaslMechanism),
    /// The node has sent SCRAM's challenge, and the client's proof comes next.
    Challenged(SaslMechanism, Box<Challenge>),
    /// The client has logged in, or has sent another request in place of a login.
    Complete,
    Failed,
}

/// The SASL state of one connection.
#[derive(Default)]
pub(super) struct Login {
    state: SaslState,
    /// After version 0 of the handshake, SASL's messages come with a length prefix but no request header.
    uses_raw_messages: bool,
    /// How the client has logged in, if it has.
    used_mechanism: Option<SaslMechanism>,
    /// The client must have logged in again by this time.
    expires: Option<SystemTime>,
}

impl Login {
    fn is_in_progress(&self) -> bool {
        matches!(self.state, SaslState::MechanismChosen(_) | SaslState::Challenged(..))
    }

    /// Whether the next frame is a raw SASL message and not a Kafka request.
    pub fn expects_raw_message(&self) -> bool {
        self.uses_raw_messages && self.is_in_progress()
    }
}

fn illegal_state() -> Refusal {
    Refusal::new(ErrorCode::IllegalSaslState, "a client logs in before other requests, and starts with SaslHandshake")
}

fn failed(message: &str) -> Refusal {
    Refusal::new(ErrorCode::SaslAuthenticationFailed, message)
}

/// The user whom the client wants to act as, which may be empty, the user, and the password (RFC 4616).
fn parse_plain(message: &[u8]) -> Option<[&str; 3]> {
    str::from_utf8(message).ok()?.split('\0').collect::<Vec<_>>().try_into().ok()
}

/// The user whom the client wants to act as, which may be empty, and the token (RFC 7628). Extensions are passed over.
fn parse_bearer(message: &[u8]) -> Option<[&str; 2]> {
    let (header, fields) = str::from_utf8(message).ok()?.split_once('\x01')?;
    let acting_as = header.strip_prefix("n,")?.strip_suffix(',')?;
    let acting_as = if acting_as.is_empty() { acting_as } else { acting_as.strip_prefix("a=")? };
    let (scheme, token) = fields.split('\x01').find_map(|field| field.strip_prefix("auth="))?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("Bearer").then_some([acting_as, token.trim()])
}

fn check_acts_as_itself(principal: Principal, acting_as: &str) -> Result<Principal, Refusal> {
    let is_itself = acting_as.is_empty() || principal.user_name() == Some(acting_as);
    if is_itself { Ok(principal) } else { Err(failed("a user cannot act as another user")) }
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
            // As in Kafka, a request that began in time may run past the end of the login.
            _ if login.expires.is_some_and(|end| SystemTime::now() > end) => {
                Err(ConnectionError::Refused("the client's login has expired, and it has not logged in again".into()))
            }
            _ => {
                login.state = SaslState::Complete;
                self.session.check_authenticated().map_err(|refusal| ConnectionError::Refused(refusal.message))
            }
        }
    }

    pub(super) fn sasl_handshake(&self, version: i16, request: SaslHandshake) -> SaslHandshakeResponse {
        let mut login = self.login.borrow_mut();
        let response = SaslHandshakeResponse::default();
        let offered = match (&login.state, login.used_mechanism) {
            (SaslState::Initial, _) => self.listener.config.mechanisms.clone(),
            (SaslState::Complete, Some(mechanism)) if version > 0 => vec![mechanism],
            _ => Vec::new(),
        };
        if offered.is_empty() {
            return response.with_error_code(ErrorCode::IllegalSaslState.number());
        }
        let chosen = offered.iter().copied().find(|mechanism| mechanism.name() == &*request.mechanism);
        login.state = chosen.map_or(SaslState::Failed, SaslState::MechanismChosen);
        login.uses_raw_messages = version == 0;
        response
            .with_error_code(chosen.map_or(ErrorCode::UnsupportedSaslMechanism.number(), |_| 0))
            .with_mechanisms(offered.iter().map(|mechanism| mechanism.name().into()).collect())
    }

    /// Takes one SASL message from the client, and returns the reply. After a wrong message, the login has failed.
    async fn sasl_step(&self, message: &[u8]) -> Result<String, Refusal> {
        use SaslMechanism::*;
        if !self.login.borrow().is_in_progress() {
            return Err(illegal_state());
        }
        let state = std::mem::replace(&mut self.login.borrow_mut().state, SaslState::Failed);
        let (mechanism, principal, reply) = match state {
            SaslState::MechanismChosen(mechanism @ (ScramSha256 | ScramSha512)) => {
                let hash = if mechanism == ScramSha256 { Mechanism::Sha256 } else { Mechanism::Sha512 };
                let challenge = self.session.begin_scram(Some(hash), message)?;
                let reply = challenge.message.clone();
                self.login.borrow_mut().state = SaslState::Challenged(mechanism, Box::new(challenge));
                return Ok(reply);
            }
            SaslState::Challenged(mechanism, challenge) => {
                let (principal, reply) = self.session.finish_scram(&challenge, message).await?;
                (mechanism, principal, reply)
            }
            SaslState::MechanismChosen(Plain) => {
                let [acting_as, user, password] =
                    parse_plain(message).ok_or_else(|| failed("the message is not PLAIN's"))?;
                let principal = self.session.check_password(user, password).await?;
                (Plain, check_acts_as_itself(principal, acting_as)?, String::new())
            }
            SaslState::MechanismChosen(OAuthBearer) => {
                let [acting_as, token] =
                    parse_bearer(message).ok_or_else(|| failed("the message is not OAUTHBEARER's"))?;
                let principal =
                    self.session.check_token(self.listener.tokens.as_ref().ok_or_else(illegal_state)?, token).await?;
                (OAuthBearer, check_acts_as_itself(principal, acting_as)?, String::new())
            }
            SaslState::Initial | SaslState::Complete | SaslState::Failed => return Err(illegal_state()),
        };
        self.complete_login(mechanism, principal).map(|()| reply)
    }

    fn complete_login(&self, mechanism: SaslMechanism, mut principal: Principal) -> Result<(), Refusal> {
        let mut login = self.login.borrow_mut();
        if login.used_mechanism.replace(mechanism).is_some() {
            let earlier = self.session.principal();
            if earlier.user_name() != principal.user_name() {
                return Err(failed("a connection can log in again only as the same user"));
            }
            principal.connected_at = earlier.connected_at;
        }
        let max_session = Some(self.listener.config.settings.max_session).filter(|limit| !limit.is_zero());
        let limit = max_session.map(|limit| SystemTime::now() + limit.min(MAX_SESSION));
        login.expires = principal.token_expires.into_iter().chain(limit).min();
        self.session.set_principal(principal);
        self.permit.mark_authenticated();
        login.state = SaslState::Complete;
        Ok(())
    }

    pub(super) async fn sasl_authenticate(
        &self,
        request: SaslAuthenticate,
    ) -> Result<SaslAuthenticateResponse, ConnectionError> {
        let outcome = match self.sasl_step(&request.auth_bytes).await {
            // Kafka's clients give up after an error in this response, but try again after a closed connection.
            Err(refusal) if refusal.code() == TRY_LOGIN_AGAIN => return Err(ConnectionError::Refused(refusal.message)),
            outcome => outcome,
        };
        let has_logged_in = outcome.is_ok() && !self.login.borrow().is_in_progress();
        let expires = self.login.borrow().expires.filter(|_| has_logged_in);
        // 0 means that the login does not expire.
        let lifetime =
            expires.map_or(0, |end| end.duration_since(SystemTime::now()).unwrap_or_default().as_millis().max(1));
        Ok(SaslAuthenticateResponse::default()
            .with_error_code(convert::error_code(&outcome))
            .with_error_message(convert::error_message(&outcome))
            .with_session_lifetime_ms(lifetime as i64)
            .with_auth_bytes(outcome.unwrap_or_default().into()))
    }

    pub(super) async fn handle_raw_sasl_message(&self, message: BytesMut) -> EncodedResponse {
        let reply = self.sasl_step(&message).await.map_err(|refusal| ConnectionError::Refused(refusal.message))?;
        Ok(vec![Bytes::copy_from_slice(&(reply.len() as u32).to_be_bytes()), reply.into()])
    }
}
