//! A node's listeners for clients: their addresses, and who may come in by each.
//!
//! `listeners` has two forms. The one-address form is `HOST:PORT`, and takes its security from `authentication.enable`,
//! `ssl.enable` and `allow.anonymous`. In Kafka's form each listener has a name, and the name has a security protocol.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use crate::{Address, ClientAuth, ConfigError, ListenerSettings, NodeSettings, Overrides, SaslMechanism};

/// The start of the name of a setting that is for one listener.
pub(crate) const LISTENER_PREFIX: &str = "listener.name.";
const MAX_LISTENERS: usize = 16;
const MAX_NAME_LEN: usize = 64;
const ANY_HOST: &str = "0.0.0.0";
/// In the name of a listener's setting, one of these may stand between the listener and the setting.
const MECHANISMS: [&str; 4] = [".oauthbearer", ".plain", ".scram.sha.256", ".scram.sha.512"];
/// A controller with no listener for clients gets one on loopback, this far from its own port.
const LOCAL_PORT_DISTANCE: u16 = 1000;

/// The name of a listener, in capitals.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenerName(pub String);

impl FromStr for ListenerName {
    type Err = ();

    fn from_str(text: &str) -> Result<ListenerName, ()> {
        let text = text.trim();
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        (is_plain && (1..=MAX_NAME_LEN).contains(&text.len()))
            .then(|| ListenerName(text.to_ascii_uppercase()))
            .ok_or(())
    }
}

impl ListenerName {
    /// The name as it stands in the names of the listener's own settings. An environment variable has no other way to
    /// write `_` and `-`.
    pub(crate) fn in_settings(name: &str) -> String {
        name.to_ascii_lowercase().replace(['_', '-'], ".")
    }
}

/// The value of `listeners` or `advertised.listeners`: one address with no name, or addresses that all have names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerAddresses(Vec<(Option<ListenerName>, Address)>);

impl FromStr for ListenerAddresses {
    type Err = ();

    fn from_str(text: &str) -> Result<ListenerAddresses, ()> {
        if !text.contains("://") {
            return Ok(ListenerAddresses(vec![(None, text.parse()?)]));
        }
        let mut all = Vec::new();
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (name, address) = item.split_once("://").ok_or(())?;
            let name = Some(name.parse()?);
            if all.len() == MAX_LISTENERS || all.iter().any(|(other, _)| *other == name) {
                return Err(());
            }
            let host = if address.starts_with(':') { ANY_HOST } else { "" };
            all.push((name, format!("{host}{address}").parse()?));
        }
        Ok(ListenerAddresses(all))
    }
}

impl ListenerAddresses {
    /// The same names and ports, on all of the machine's addresses. `None` in the one-address form.
    pub(crate) fn on_any_host(&self) -> Option<String> {
        let each = self.0.iter().map(|(name, address)| Some(format!("{}://:{}", name.as_ref()?.0, address.port)));
        Some(each.collect::<Option<Vec<_>>>()?.join(","))
    }

    fn get(&self, name: Option<&ListenerName>) -> Option<&Address> {
        self.0.iter().find(|(other, _)| other.as_ref() == name).map(|(_, address)| address)
    }
}

/// Kafka's four combinations of TLS and SASL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SecurityProtocol {
    tls: bool,
    sasl: bool,
}

impl FromStr for SecurityProtocol {
    type Err = ();

    fn from_str(text: &str) -> Result<SecurityProtocol, ()> {
        match &*text.trim().to_ascii_uppercase() {
            "PLAINTEXT" => Ok(SecurityProtocol { tls: false, sasl: false }),
            "SSL" => Ok(SecurityProtocol { tls: true, sasl: false }),
            "SASL_PLAINTEXT" => Ok(SecurityProtocol { tls: false, sasl: true }),
            "SASL_SSL" => Ok(SecurityProtocol { tls: true, sasl: true }),
            _ => Err(()),
        }
    }
}

/// The value of `listener.security.protocol.map`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProtocolMap(BTreeMap<ListenerName, SecurityProtocol>);

impl FromStr for ProtocolMap {
    type Err = ();

    fn from_str(text: &str) -> Result<ProtocolMap, ()> {
        let mut map = BTreeMap::new();
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (name, protocol) = item.split_once(':').ok_or(())?;
            let protocol = protocol.parse()?;
            if map.insert(name.parse()?, protocol).is_some_and(|earlier| earlier != protocol) {
                return Err(());
            }
        }
        Ok(ProtocolMap(map))
    }
}

/// One TCP port for clients, with all that its settings say about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// `None` in the one-address form.
    pub name: Option<ListenerName>,
    /// Other nodes use this listener, and QUIC is served on its UDP port. A node has exactly one such listener.
    pub is_main: bool,
    pub address: Address,
    pub advertised: Address,
    /// Whether Kafka's clients use TLS. The native protocol always does.
    pub uses_tls: bool,
    /// Whether a client's certificate says who the user is. On a listener with SASL, only the login says that.
    pub takes_certificates: bool,
    pub client_auth: ClientAuth,
    /// Whether a client that has not shown who it is gets refused. Otherwise it is the user `ANONYMOUS`.
    pub requires_login: bool,
    /// Empty if the listener does not use SASL.
    pub mechanisms: Vec<SaslMechanism>,
    pub settings: ListenerSettings,
}

impl Listener {
    /// The name by which the metadata lists this listener's address. `None` for the main listener.
    pub fn extra_name(&self) -> Option<&str> {
        self.name.as_ref().filter(|_| !self.is_main).map(|name| &*name.0)
    }

    /// Whether a native client may log in with a password. Its handshake cannot require a certificate, so a password must
    /// not let it in where Kafka's clients need one.
    pub fn takes_passwords(&self) -> bool {
        !(self.uses_tls && self.client_auth == ClientAuth::Required)
            && self.mechanisms.iter().any(|mechanism| *mechanism != SaslMechanism::OAuthBearer)
    }

    /// Whether a client may send a password or a token that anybody on the network could read.
    pub fn takes_secrets_in_clear(&self) -> bool {
        !self.uses_tls && self.mechanisms.iter().any(|mechanism| mechanism.sends_secret())
    }

    /// A listener of the one-address form.
    pub(crate) fn unnamed(node: &NodeSettings, address: Address, settings: ListenerSettings) -> Listener {
        let uses_tls = node.uses_tls();
        let mut mechanisms = settings.mechanisms.0.clone();
        mechanisms.retain(|mechanism| uses_tls || address.is_loopback() || !mechanism.sends_secret());
        Listener {
            name: None,
            is_main: true,
            advertised: node.public_address(),
            address,
            uses_tls,
            takes_certificates: true,
            client_auth: settings.client_auth.unwrap_or(ClientAuth::Requested),
            requires_login: (node.authentication && !node.allow_anonymous)
                || (uses_tls && settings.client_auth == Some(ClientAuth::Required)),
            mechanisms,
            settings,
        }
    }

    fn named(
        node: &NodeSettings,
        name: &ListenerName,
        address: Address,
        all: &Overrides,
    ) -> Result<Listener, ConfigError> {
        let mapped = node.protocols.as_ref().and_then(|map| map.0.get(name).copied());
        let SecurityProtocol { tls, sasl } = mapped.or(name.0.parse().ok()).ok_or_else(|| {
            conflict(format!("listener.security.protocol.map gives no protocol for the listener {}", name.0))
        })?;
        let of_listeners = all.iter().filter_map(|(key, value)| Some((node.listener_setting(key)?, value)));
        let own = of_listeners.filter(|((listener, _), _)| *listener == name);
        let own: Overrides = own.map(|((_, setting), value)| (setting.to_owned(), value.clone())).collect();
        let settings = ListenerSettings::read(&[&own, all])?;
        // As in Kafka, a listener with SASL asks for certificates only if its own setting says so.
        let asks_for_certificates = tls && (!sasl || own.contains_key("ssl.client.auth"));
        let client_auth = settings.client_auth.filter(|_| asks_for_certificates).unwrap_or(ClientAuth::None);
        Ok(Listener {
            name: Some(name.clone()),
            is_main: node.main_listener().0 == Some(name),
            advertised: node.advertised_address(Some(name), &address),
            address,
            uses_tls: tls,
            takes_certificates: !sasl,
            client_auth,
            requires_login: sasl || client_auth == ClientAuth::Required,
            mechanisms: if sasl { settings.mechanisms.0.clone() } else { Vec::new() },
            settings,
        })
    }

    fn check(&self) -> Result<(), ConfigError> {
        let settings = &self.settings;
        let missing = match () {
            () if settings.keystore_key.is_some() && settings.keystore.is_none() => {
                "ssl.keystore.key.location needs ssl.keystore.location"
            }
            () if !self.mechanisms.contains(&SaslMechanism::OAuthBearer) => return Ok(()),
            () if settings.jwks.is_none() => "OAUTHBEARER needs sasl.oauthbearer.jwks.endpoint.url",
            () if settings.issuer.is_none() => "OAUTHBEARER needs sasl.oauthbearer.expected.issuer",
            () if settings.audiences.is_none() => "OAUTHBEARER needs sasl.oauthbearer.expected.audience",
            () => return Ok(()),
        };
        Err(conflict(format!("for the listener on {}: {missing}", self.address)))
    }
}

fn conflict(message: impl ToString) -> ConfigError {
    ConfigError::Conflict(message.to_string())
}

impl NodeSettings {
    fn is_controller_listener(&self, name: Option<&ListenerName>) -> bool {
        name.is_some_and(|name| self.controller_listeners.iter().any(|names| names.0.contains(name)))
    }

    fn client_addresses(&self) -> impl Iterator<Item = (Option<&ListenerName>, &Address)> {
        let all = self.listeners.0.iter().map(|(name, address)| (name.as_ref(), address));
        all.filter(|(name, _)| !self.is_controller_listener(*name))
    }

    /// The listener that the settings name for traffic between nodes. Without such a setting it is `PLAINTEXT`, as in
    /// Kafka, or else the first.
    fn main_listener(&self) -> (Option<&ListenerName>, &Address) {
        let wanted = self.main_listener.as_ref().map_or("PLAINTEXT", |name| &name.0);
        let named = self.client_addresses().find(|(name, _)| name.is_some_and(|name| name.0 == wanted));
        let (name, address) = &self.listeners.0[0];
        named.or_else(|| self.client_addresses().next()).unwrap_or((name.as_ref(), address))
    }

    fn advertised_address(&self, name: Option<&ListenerName>, own: &Address) -> Address {
        let address = self.advertised.as_ref().and_then(|advertised| advertised.get(name)).unwrap_or(own);
        // As in Kafka, a named listener with no host advertises the name of the machine.
        let host_name = || std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let host = (name.is_some() && address.is_unspecified()).then(host_name).flatten();
        host.map_or_else(|| address.clone(), |host| Address { host: host.trim().into(), port: address.port })
    }

    /// The address of the main listener.
    pub fn listener(&self) -> &Address {
        self.main_listener().1
    }

    /// The address that this node advertises to other nodes, and to the clients of its main listener.
    pub fn public_address(&self) -> Address {
        let (name, address) = self.main_listener();
        self.advertised_address(name, address)
    }

    /// The address that `listeners` gives to the controller, if it gives one.
    pub fn controller_listener(&self) -> Option<&Address> {
        self.listeners.0.iter().find(|(name, _)| self.is_controller_listener(name.as_ref())).map(|(_, address)| address)
    }

    /// The address that `advertised.listeners` gives to the controller, if it gives one.
    pub(crate) fn advertised_controller(&self) -> Option<&Address> {
        let mut advertised = self.advertised.iter().flat_map(|advertised| &advertised.0);
        advertised.find(|(name, _)| self.is_controller_listener(name.as_ref())).map(|(_, address)| address)
    }

    /// The node's listeners for clients, the main one first. `all` has the node's settings as text, and relative paths
    /// start from `directory`.
    pub(crate) fn resolve_listeners(&self, all: &Overrides, directory: &Path) -> Result<Vec<Listener>, ConfigError> {
        self.check_listener_names(all)?;
        let mut listeners = Vec::new();
        for (name, address) in self.client_addresses() {
            let mut listener = match name {
                Some(name) => Listener::named(self, name, address.clone(), all)?,
                None => Listener::unnamed(self, address.clone(), ListenerSettings::read(&[all])?),
            };
            listener.check()?;
            let ListenerSettings { keystore, keystore_key, truststore, .. } = &mut listener.settings;
            [keystore, keystore_key, truststore].into_iter().flatten().for_each(|path| *path = directory.join(&*path));
            listeners.push(listener);
        }
        listeners.sort_by_key(|listener| !listener.is_main);
        Ok(listeners)
    }

    /// The listener and the setting that a name such as `listener.name.outside.ssl.client.auth` stands for.
    fn listener_setting(&self, key: &str) -> Option<(&ListenerName, &'static str)> {
        let rest = key.strip_prefix(LISTENER_PREFIX)?;
        let find = |wanted: &str| {
            let names = self.listeners.0.iter().filter_map(|(name, _)| name.as_ref());
            let mut names = names.chain(self.controller_listeners.iter().flat_map(|names| &names.0));
            names.find(|name| ListenerName::in_settings(&name.0) == wanted)
        };
        ListenerSettings::ALL.iter().find_map(|setting| {
            let listener = rest.strip_suffix(setting.name)?.strip_suffix('.')?;
            let is_of_mechanism = setting.name.starts_with("sasl.") || setting.name == "connections.max.reauth.ms";
            let without_mechanism = MECHANISMS.iter().find_map(|mechanism| listener.strip_suffix(mechanism));
            let name = find(listener).or_else(|| find(without_mechanism.filter(|_| is_of_mechanism)?))?;
            Some((name, setting.name))
        })
    }

    /// In Kafka, a node that is only a controller has no other listener. Here every node has a main listener.
    pub(crate) fn add_missing_main_listener(&mut self) {
        if !self.roles.broker && self.client_addresses().next().is_none() {
            let own = self.listener().port;
            let port = own.checked_add(LOCAL_PORT_DISTANCE).unwrap_or_else(|| own - LOCAL_PORT_DISTANCE);
            self.listeners.0.push((None, Address { host: "127.0.0.1".into(), port }));
            self.main_listener = None;
        }
    }

    /// Checks that the other settings name only listeners that exist.
    fn check_listener_names(&self, all: &Overrides) -> Result<(), ConfigError> {
        if self.client_addresses().next().is_none() {
            return Err(conflict("listeners has only the controller's, and a broker needs one for clients"));
        }
        if let Some(name) = self.main_listener.as_ref().filter(|&name| self.main_listener().0 != Some(name)) {
            return Err(conflict(format!(
                "inter.broker.listener.name is {}, which is no listener for clients",
                name.0
            )));
        }
        let mut advertised = self.advertised.iter().flat_map(|advertised| &advertised.0);
        if let Some((_, address)) = advertised.find(|(name, _)| self.listeners.get(name.as_ref()).is_none()) {
            return Err(conflict(format!(
                "{address} in advertised.listeners must have the name of one of the listeners"
            )));
        }
        if let Some((listener, voter)) = self.controller_listener().zip(self.controller_address())
            && listener.port != voter.port
        {
            return Err(conflict(format!(
                "the controller's listener is {listener}, but controller.quorum.voters has {voter}"
            )));
        }
        match all.keys().find(|key| key.starts_with(LISTENER_PREFIX) && self.listener_setting(key).is_none()) {
            Some(key) => Err(conflict(format!("{key} is for a listener that is not in listeners"))),
            None => Ok(()),
        }
    }
}
