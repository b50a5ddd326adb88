//! Who a client is, and what it may do. The native protocol, the Kafka protocol and HTTP all ask the one [`Authorizer`].

mod acls;
mod authorizer;
mod connections;
mod failed_logins;
pub mod grant;
mod jwks;
mod logins;
mod meters;
mod principal;
mod tokens;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use authorizer::{Authorizer, LOGIN_TIMEOUT, ResourceRef};
pub use connections::{ConnectionLimiter, ConnectionPermit};
pub use logins::{Logins, TRY_LOGIN_AGAIN};
pub use meters::{Meter, Meters};
pub use principal::Principal;
pub use tokens::TokenVerifier;

/// The locks of this module are taken only to connect, to log in and to find a quota's meter, and never for each record.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
