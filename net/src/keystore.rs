//! Reads Java's keystores and truststores in the format PKCS #12.

use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use pem::Pem;

use crate::tls::{TlsError, unusable};

/// The first bytes of a file in Java's older format.
const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];

fn open(store: &[u8], password: &str, what: &'static str, policy: Pkcs12ImportPolicy) -> Result<KeyStore, TlsError> {
    if store.starts_with(&JKS_MAGIC) {
        return Err(unusable(what)(
            "it has the old JKS format; convert it with `keytool -importkeystore -srckeystore OLD -destkeystore NEW \
             -deststoretype pkcs12`",
        ));
    }
    KeyStore::from_pkcs12(store, password, policy)
        .map_err(|error| unusable(what)(format!("its password is wrong, or it is not in PKCS #12 ({error})")))
}

fn certificate_block(certificate: &p12_keystore::Certificate) -> Pem {
    Pem::new("CERTIFICATE", certificate.as_der())
}

/// The keystore's private key and the certificates of that key, in PEM.
pub fn identity_as_pem(store: &[u8], password: &str) -> Result<Vec<u8>, TlsError> {
    let store = open(store, password, "keystore", Pkcs12ImportPolicy::Relaxed)?;
    let (_, chain) = store.private_key_chain().ok_or_else(|| unusable("keystore")("it holds no private key"))?;
    let mut blocks: Vec<_> = chain.certs().iter().map(certificate_block).collect();
    blocks.push(Pem::new("PRIVATE KEY", chain.key().as_der()));
    Ok(pem::encode_many(&blocks).into_bytes())
}

/// The store's certificates in PEM, also those that lack Java's mark of trust, as OpenSSL writes them.
pub fn authorities_as_pem(store: &[u8], password: &str) -> Result<Vec<u8>, TlsError> {
    let store = open(store, password, "truststore", Pkcs12ImportPolicy::Raw)?;
    let trusted = store.entries().filter_map(|(_, entry)| match entry {
        KeyStoreEntry::Certificate(certificate) => Some(certificate),
        KeyStoreEntry::PrivateKeyChain(chain) => chain.certs().first(),
        KeyStoreEntry::Secret(_) => None,
    });
    Ok(pem::encode_many(&trusted.map(certificate_block).collect::<Vec<_>>()).into_bytes())
}
