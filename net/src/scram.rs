//! SCRAM (RFC 5802) as Kafka implements it: there is no channel binding, and passwords are used as plain UTF-8, without
//! normalization.
//!
//! The password is never sent, and a node stores only a [`Verifier`]. No input makes a function here panic.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use rkyv::{Archive, Deserialize, Serialize};

/// The PBKDF2 iteration counts that Kafka allows.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
const DEFAULT_ITERATIONS: u32 = 8192;
const SALT_LEN: usize = 24;
const MAX_SALT_LEN: usize = 256;

/// The hash function that SCRAM uses.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Mechanism {
    Sha256,
    Sha512,
}

impl Mechanism {
    pub const BOTH: [Mechanism; 2] = [Mechanism::Sha256, Mechanism::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Mechanism::Sha256 => "SCRAM-SHA-256",
            Mechanism::Sha512 => "SCRAM-SHA-512",
        }
    }

    fn algorithms(self) -> (&'static digest::Algorithm, hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Mechanism::Sha256 => (&digest::SHA256, hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Mechanism::Sha512 => (&digest::SHA512, hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn key_len(self) -> usize {
        self.algorithms().0.output_len()
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0, bytes).as_ref().to_vec()
    }

    fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().1, key), message).as_ref().to_vec()
    }

    fn salt_password(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let mut salted = vec![0; self.key_len()];
        let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(self.algorithms().2, rounds, salt, password.as_bytes(), &mut salted);
        salted
    }
}

fn random_bytes() -> [u8; SALT_LEN] {
    let mut bytes = [0; SALT_LEN];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel provides random bytes");
    bytes
}

/// A random string that is suitable as a nonce or a password.
pub fn random_text() -> String {
    URL_SAFE_NO_PAD.encode(random_bytes())
}

fn constant_time_eq(left: &[u8], right: &[u8]) -> bool {
    verify_slices_are_equal(left, right).is_ok()
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

/// The secret from which the salts of [decoy verifiers](Verifier::decoy) are derived.
#[derive(Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DecoySecret([u8; SALT_LEN]);

impl DecoySecret {
    pub fn random() -> DecoySecret {
        DecoySecret(random_bytes())
    }
}

impl fmt::Debug for DecoySecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DecoySecret").finish_non_exhaustive()
    }
}

/// Takes the same time wherever the two passwords differ.
pub fn is_same_password(left: &str, right: &str) -> bool {
    let [left, right] =
        [left, right].map(|password| aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, password.as_bytes()));
    aws_lc_rs::constant_time::verify_slices_are_equal(left.as_ref(), right.as_ref()).is_ok()
}

/// What a node stores in order to check a password: SCRAM's salt, iteration count, StoredKey and ServerKey.
#[derive(Clone, PartialEq, Eq, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
pub struct Verifier {
    pub mechanism: Mechanism,
    pub iterations: u32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").field("mechanism", &self.mechanism).finish_non_exhaustive()
    }
}

impl Verifier {
    pub fn new(mechanism: Mechanism, password: &str) -> Verifier {
        let salt = random_bytes();
        Verifier::from_salted(
            mechanism,
            DEFAULT_ITERATIONS,
            &salt,
            &mechanism.salt_password(password, &salt, DEFAULT_ITERATIONS),
        )
    }

    pub fn from_salted(mechanism: Mechanism, iterations: u32, salt: &[u8], salted: &[u8]) -> Verifier {
        let stored_key = mechanism.hash(&mechanism.sign(salted, b"Client Key"));
        Verifier {
            mechanism,
            iterations,
            salt: salt.into(),
            stored_key,
            server_key: mechanism.sign(salted, b"Server Key"),
        }
    }

    /// A verifier for a user who does not exist, so that a login does not reveal which users exist. Its salt looks real
    /// and is the same each time, and it accepts no password.
    pub fn decoy(mechanism: Mechanism, user: &str, secret: Option<&DecoySecret>) -> Verifier {
        let salt = &mechanism.sign(secret.map_or(&[], |secret| &secret.0), user.as_bytes())[..SALT_LEN];
        Verifier::from_salted(mechanism, DEFAULT_ITERATIONS, salt, &random_bytes())
    }

    pub fn is_well_formed(&self) -> bool {
        ITERATIONS.contains(&self.iterations)
            && (1..=MAX_SALT_LEN).contains(&self.salt.len())
            && [&self.stored_key, &self.server_key].iter().all(|key| key.len() == self.mechanism.key_len())
    }

    /// Checks a plain password. This takes some milliseconds, because PBKDF2 is slow on purpose.
    pub fn accepts(&self, password: &str) -> bool {
        let salted = self.mechanism.salt_password(password, &self.salt, self.iterations);
        constant_time_eq(&self.mechanism.sign(&salted, b"Server Key"), &self.server_key)
    }
}

/// SCRAM's client-first message, parsed.
pub struct ClientFirst {
    pub user: String,
    /// The GS2 header.
    header: String,
    /// The message without its GS2 header.
    bare: String,
    nonce: String,
}

impl ClientFirst {
    pub fn parse(message: &[u8]) -> Option<ClientFirst> {
        let message = str::from_utf8(message).ok()?;
        let (authzid, bare) = message.strip_prefix("n,").or(message.strip_prefix("y,"))?.split_once(',')?;
        let mut fields = bare.split(',');
        let name = fields.next()?.strip_prefix("n=")?;
        let nonce = fields.next()?.strip_prefix("r=")?;
        (!nonce.is_empty() && (authzid.is_empty() || authzid.strip_prefix("a=") == Some(name))).then(|| ClientFirst {
            user: name.replace("=2C", ",").replace("=3D", "="),
            header: message[..message.len() - bare.len()].into(),
            bare: bare.into(),
            nonce: nonce.into(),
        })
    }

    pub fn challenge(self, verifier: Verifier) -> Challenge {
        self.challenge_with(verifier, &random_text())
    }

    fn challenge_with(self, verifier: Verifier, server_nonce: &str) -> Challenge {
        let nonce = format!("{}{server_nonce}", self.nonce);
        let message = format!("r={nonce},s={},i={}", STANDARD.encode(&verifier.salt), verifier.iterations);
        Challenge { greeting: self, verifier, nonce, message }
    }
}

/// SCRAM's server-first message, and the state that the node needs in order to verify the client's proof.
pub struct Challenge {
    pub greeting: ClientFirst,
    pub message: String,
    pub verifier: Verifier,
    nonce: String,
}

impl Challenge {
    /// Verifies the client-final message. Returns the server-final message if the proof is correct.
    pub fn verify(&self, message: &[u8]) -> Option<String> {
        let (without_proof, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let mut fields = without_proof.split(',');
        let binding = fields.next()?.strip_prefix("c=")?;
        let nonce = fields.next()?.strip_prefix("r=")?;
        // librdkafka before 2.6.1 repeats the client nonce in front of the combined nonce.
        let is_fresh = nonce == self.nonce || nonce.strip_prefix(&self.greeting.nonce) == Some(&self.nonce);
        let Verifier { mechanism, stored_key, server_key, .. } = &self.verifier;
        let auth_message = format!("{},{},{without_proof}", self.greeting.bare, self.message);
        let client_key = xor(&STANDARD.decode(proof).ok()?, &mechanism.sign(stored_key, auth_message.as_bytes()));
        (is_fresh
            && binding == STANDARD.encode(&self.greeting.header)
            && constant_time_eq(&mechanism.hash(&client_key), stored_key))
        .then(|| format!("v={}", STANDARD.encode(mechanism.sign(server_key, auth_message.as_bytes()))))
    }
}

/// The client side of SCRAM: a user name and password. Call [`greet`](Self::greet), and then [`prove`](Self::prove)
/// with the node's challenge.
pub struct Password {
    user: String,
    password: String,
    /// The last salted password and its parameters, so that further connections do not run PBKDF2 again.
    salted_cache: Mutex<Option<(SaltParams, Vec<u8>)>>,
}

/// The inputs of PBKDF2, apart from the password.
#[derive(Clone, PartialEq, Eq)]
struct SaltParams {
    mechanism: Mechanism,
    salt: Vec<u8>,
    iterations: u32,
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Password").field("user", &self.user).finish_non_exhaustive()
    }
}

impl Password {
    pub fn new(user: String, password: String) -> Password {
        Password { user, password, salted_cache: Mutex::default() }
    }

    /// Returns a client-first message with a new nonce.
    pub fn client_first(&self) -> String {
        format!("n,,n={},r={}", self.user.replace('=', "=3D").replace(',', "=2C"), random_text())
    }

    /// Returns the client-final message, which holds the proof, and the server-final message to expect. Only a node
    /// that has the password's verifier can send that message.
    pub fn prove(&self, mechanism: Mechanism, greeting: &str, challenge: &[u8]) -> Option<(String, String)> {
        let greeting = ClientFirst::parse(greeting.as_bytes())?;
        let challenge = str::from_utf8(challenge).ok()?;
        let mut fields = challenge.split(',');
        let mut field = |name: &str| fields.next()?.strip_prefix(name);
        let nonce = field("r=").filter(|nonce| nonce.starts_with(&greeting.nonce))?;
        let salt = STANDARD.decode(field("s=")?).ok()?;
        let iterations = field("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;

        let mut salted_cache = self.salted_cache.lock().unwrap_or_else(PoisonError::into_inner);
        let params = SaltParams { mechanism, salt, iterations };
        salted_cache.take_if(|(cached, _)| *cached != params);
        let (_, salted) = salted_cache
            .get_or_insert_with(|| (params.clone(), mechanism.salt_password(&self.password, &params.salt, iterations)));
        let Verifier { stored_key, server_key, .. } =
            Verifier::from_salted(mechanism, iterations, &params.salt, salted);
        let without_proof = format!("c={},r={nonce}", STANDARD.encode(&greeting.header));
        let auth_message = format!("{},{challenge},{without_proof}", greeting.bare);
        let proof = xor(&mechanism.sign(salted, b"Client Key"), &mechanism.sign(&stored_key, auth_message.as_bytes()));
        let expected = format!("v={}", STANDARD.encode(mechanism.sign(&server_key, auth_message.as_bytes())));
        Some((format!("{without_proof},p={}", STANDARD.encode(proof)), expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_give_the_values_of_rfc_7677() {
        let mechanism = Mechanism::Sha256;
        let salt = STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let verifier = Verifier::from_salted(mechanism, 4096, &salt, &mechanism.salt_password("pencil", &salt, 4096));
        let greeting = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
        let challenge =
            ClientFirst::parse(greeting.as_bytes()).unwrap().challenge_with(verifier, "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let password = Password::new("user".into(), "pencil".into());
        let (proof, expected) = password.prove(mechanism, greeting, challenge.message.as_bytes()).unwrap();
        assert!(proof.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{proof}");
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(challenge.verify(proof.as_bytes()), Some(expected));
        assert!((0..proof.len()).all(|len| challenge.verify(&proof.as_bytes()[..len]).is_none()));
    }

    #[test]
    fn a_proof_serves_for_one_password_and_one_challenge() {
        for mechanism in Mechanism::BOTH {
            let verifier = Verifier::new(mechanism, "rïght");
            let name = "a=2C,b";
            let right = Password::new(name.into(), "rïght".into());
            let wrong = Password::new(name.into(), "wrong".into());
            let greeting = right.client_first();
            let [first, second] =
                [(); 2].map(|()| ClientFirst::parse(greeting.as_bytes()).unwrap().challenge(verifier.clone()));
            let proof =
                |by: &Password| by.prove(mechanism, &greeting, first.message.as_bytes()).unwrap().0.into_bytes();
            assert_eq!(first.greeting.user, name);
            assert!(first.verify(&proof(&right)).is_some());
            assert!(first.verify(&proof(&wrong)).is_none() && second.verify(&proof(&right)).is_none());
            assert!(verifier.accepts("rïght") && !verifier.accepts("wrong"));
        }
        assert!(ClientFirst::parse(b"n,a=admin,n=user,r=x").is_none());
    }
}
