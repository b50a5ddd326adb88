//! Who a client is, and what it may do. The native protocol, the Kafka protocol and HTTP all ask the one [`Authorizer`].

mod acls;
mod authorizer;
mod connections;
mod failed_logins;
pub mod grant;
mod principal;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use authorizer::{Authorizer, LOGIN_TIMEOUT, ResourceRef};
pub use connections::{ConnectionLimiter, ConnectionPermit};
pub use principal::Principal;

/// The locks of this module are taken only to connect and to log in, and never on the path of a record.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
