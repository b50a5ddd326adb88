//! Client quotas, and the client id by which a node chooses them. Since protocol 2.

use std::fmt;

use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;

/// The client id of a native client that has not given one.
pub const DEFAULT_CLIENT_ID: &str = "abreast";
pub const MAX_CLIENT_ID_LEN: usize = 255;

requests! {
    since 2;
    200: SetClientId => ClientIdSet,
    202: AlterQuotas => QuotasAltered,
    204: ListQuotas => ListedQuotas,
}

wire! {
    /// Gives the connection its client id, for all later requests.
    pub struct SetClientId(pub String);

    /// The reply to [`SetClientId`].
    pub struct ClientIdSet;

    /// Changes the quotas of one entity. It is safe to repeat.
    pub struct AlterQuotas {
        pub entity: QuotaEntity,
        /// A quota without a value is removed.
        pub quotas: Vec<(String, Option<String>)>,
        pub timeout: u32,
    }

    /// The reply to [`AlterQuotas`].
    pub struct QuotasAltered {
        /// Metadata of this version shows the change.
        pub version: u64,
    }

    /// Asks any node for all quotas.
    pub struct ListQuotas;

    /// The reply to [`ListQuotas`].
    pub struct ListedQuotas {
        pub version: u64,
        pub entities: Vec<(QuotaEntity, Vec<(String, String)>)>,
    }

    /// One user, client id or address, or the default for all of them.
    #[derive(PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
    pub enum QuotaName {
        /// Only this one.
        Named(String),
        /// Each one that has no quota of its own. They do not share the quota: each has the whole of it.
        Default,
    }

    /// Whom a quota applies to: a user, a client id, both together, or an IP address.
    #[derive(Default, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
    #[non_exhaustive]
    pub struct QuotaEntity {
        /// The user. A client that has not logged in is the user `ANONYMOUS`.
        pub user: Option<QuotaName>,
        /// The client id.
        pub client_id: Option<QuotaName>,
        /// The IP address. It cannot be combined with a user or a client id.
        pub ip: Option<QuotaName>,
    }
}

impl From<&str> for QuotaName {
    fn from(name: &str) -> QuotaName {
        QuotaName::Named(name.into())
    }
}

impl QuotaEntity {
    /// All connections of a user together.
    pub fn user(name: impl Into<QuotaName>) -> QuotaEntity {
        QuotaEntity { user: Some(name.into()), ..QuotaEntity::default() }
    }

    /// All connections with a client id together, of any user.
    pub fn client_id(id: impl Into<QuotaName>) -> QuotaEntity {
        QuotaEntity::default().with_client_id(id)
    }

    /// All connections from an IP address together.
    pub fn ip(address: impl Into<QuotaName>) -> QuotaEntity {
        QuotaEntity { ip: Some(address.into()), ..QuotaEntity::default() }
    }

    /// Narrows a user's entity to the connections with this client id.
    #[must_use]
    pub fn with_client_id(self, id: impl Into<QuotaName>) -> QuotaEntity {
        QuotaEntity { client_id: Some(id.into()), ..self }
    }

    /// Each part that the entity has, with Kafka's name for its type.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &QuotaName)> {
        let parts = [("user", &self.user), ("client-id", &self.client_id), ("ip", &self.ip)];
        parts.into_iter().filter_map(|(kind, name)| Some((kind, name.as_ref()?)))
    }
}

/// For example `user "ann", default client-id`.
impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(kind, name)| match name {
            QuotaName::Named(name) => format!("{kind} {name:?}"),
            QuotaName::Default => format!("default {kind}"),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}
