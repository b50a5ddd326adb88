//! SCRAM (RFC 5802) as Kafka speaks it: with no channel binding, and passwords taken as the UTF-8 that they are.
//!
//! The password never travels, and a node stores only what checks it. No function here panics on any bytes.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use rkyv::{Archive, Deserialize, Serialize};

/// Kafka's bounds.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
const USUAL_ITERATIONS: u32 = 8192;
const SALT_LEN: usize = 24;
const MAX_SALT_LEN: usize = 256;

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

    fn stretch(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let (mut salted, rounds) = (vec![0; self.key_len()], NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN));
        pbkdf2::derive(self.algorithms().2, rounds, salt, password.as_bytes(), &mut salted);
        salted
    }
}

fn random_bytes() -> [u8; SALT_LEN] {
    let mut bytes = [0; SALT_LEN];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// Fit for a nonce, or a password.
pub fn random_text() -> String {
    URL_SAFE_NO_PAD.encode(random_bytes())
}

fn is_same(one: &[u8], other: &[u8]) -> bool {
    verify_slices_are_equal(one, other).is_ok()
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(one, other)| one ^ other).collect()
}

/// What the salts of users who do not exist are made from.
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

/// What a node keeps of a password.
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
        Verifier::from_salted(mechanism, USUAL_ITERATIONS, &salt, &mechanism.stretch(password, &salt, USUAL_ITERATIONS))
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

    /// For a user who does not exist. It looks like a real one, is the same each time, and accepts nothing.
    pub fn decoy(mechanism: Mechanism, user: &str, secret: Option<&DecoySecret>) -> Verifier {
        let salt = &mechanism.sign(secret.map_or(&[], |secret| &secret.0), user.as_bytes())[..SALT_LEN];
        Verifier::from_salted(mechanism, USUAL_ITERATIONS, salt, &random_bytes())
    }

    pub fn is_well_formed(&self) -> bool {
        ITERATIONS.contains(&self.iterations)
            && (1..=MAX_SALT_LEN).contains(&self.salt.len())
            && [&self.stored_key, &self.server_key].iter().all(|key| key.len() == self.mechanism.key_len())
    }

    /// Takes some milliseconds, by design.
    pub fn accepts(&self, password: &str) -> bool {
        let salted = self.mechanism.stretch(password, &self.salt, self.iterations);
        is_same(&self.mechanism.sign(&salted, b"Server Key"), &self.server_key)
    }
}

/// A client's first message.
pub struct Greeting {
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

impl Greeting {
    pub fn parse(message: &[u8]) -> Option<Greeting> {
        let message = str::from_utf8(message).ok()?;
        let (acting_as, bare) = message.strip_prefix("n,").or(message.strip_prefix("y,"))?.split_once(',')?;
        let mut fields = bare.split(',');
        let (name, nonce) = (fields.next()?.strip_prefix("n=")?, fields.next()?.strip_prefix("r=")?);
        (!nonce.is_empty() && (acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name))).then(|| Greeting {
            user: name.replace("=2C", ",").replace("=3D", "="),
            header: message[..message.len() - bare.len()].into(),
            bare: bare.into(),
            nonce: nonce.into(),
        })
    }

    pub fn challenge(self, verifier: Verifier) -> Challenge {
        self.challenge_with(verifier, &random_text())
    }

    fn challenge_with(self, verifier: Verifier, own_nonce: &str) -> Challenge {
        let nonce = format!("{}{own_nonce}", self.nonce);
        let message = format!("r={nonce},s={},i={}", STANDARD.encode(&verifier.salt), verifier.iterations);
        Challenge { greeting: self, verifier, nonce, message }
    }
}

/// The node's answer to a greeting, and what it needs to judge the proof.
pub struct Challenge {
    pub greeting: Greeting,
    pub message: String,
    pub verifier: Verifier,
    nonce: String,
}

impl Challenge {
    /// The node's last message, if the proof is right.
    pub fn judge(&self, message: &[u8]) -> Option<String> {
        let (signed, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let mut fields = signed.split(',');
        let (binding, nonce) = (fields.next()?.strip_prefix("c=")?, fields.next()?.strip_prefix("r=")?);
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let is_fresh = nonce == self.nonce || nonce.strip_prefix(&self.greeting.nonce) == Some(&self.nonce);
        let Verifier { mechanism, stored_key, server_key, .. } = &self.verifier;
        let exchange = format!("{},{},{signed}", self.greeting.bare, self.message);
        let client_key = xor(&STANDARD.decode(proof).ok()?, &mechanism.sign(stored_key, exchange.as_bytes()));
        (is_fresh
            && binding == STANDARD.encode(&self.greeting.header)
            && is_same(&mechanism.hash(&client_key), stored_key))
        .then(|| format!("v={}", STANDARD.encode(mechanism.sign(server_key, exchange.as_bytes()))))
    }
}

/// A client's name and password.
pub struct Password {
    user: String,
    password: String,
    /// The last stretching and what it came from, so that further connections cost nothing.
    stretched: Mutex<Option<(Stretching, Vec<u8>)>>,
}

type Stretching = (Mechanism, Vec<u8>, u32);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Password").field("user", &self.user).finish_non_exhaustive()
    }
}

impl Password {
    pub fn new(user: String, password: String) -> Password {
        Password { user, password, stretched: Mutex::default() }
    }

    pub fn greet(&self) -> String {
        format!("n,,n={},r={}", self.user.replace('=', "=3D").replace(',', "=2C"), random_text())
    }

    /// The proof, and the last message by which a node shows that it knows the password too.
    pub fn prove(&self, mechanism: Mechanism, greeting: &str, challenge: &[u8]) -> Option<(String, String)> {
        let (greeting, challenge) = (Greeting::parse(greeting.as_bytes())?, str::from_utf8(challenge).ok()?);
        let mut fields = challenge.split(',');
        let mut field = |name: &str| fields.next()?.strip_prefix(name);
        let nonce = field("r=").filter(|nonce| nonce.starts_with(&greeting.nonce))?;
        let salt = STANDARD.decode(field("s=")?).ok()?;
        let iterations = field("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;

        let (mut stretched, wanted) =
            (self.stretched.lock().unwrap_or_else(PoisonError::into_inner), (mechanism, salt, iterations));
        stretched.take_if(|(known, _)| *known != wanted);
        let (_, salted) =
            stretched.get_or_insert_with(|| (wanted.clone(), mechanism.stretch(&self.password, &wanted.1, iterations)));
        let Verifier { stored_key, server_key, .. } = Verifier::from_salted(mechanism, iterations, &wanted.1, salted);
        let signed = format!("c={},r={nonce}", STANDARD.encode(&greeting.header));
        let exchange = format!("{},{challenge},{signed}", greeting.bare);
        let proof = xor(&mechanism.sign(salted, b"Client Key"), &mechanism.sign(&stored_key, exchange.as_bytes()));
        let expected = format!("v={}", STANDARD.encode(mechanism.sign(&server_key, exchange.as_bytes())));
        Some((format!("{signed},p={}", STANDARD.encode(proof)), expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_give_the_values_of_rfc_7677() {
        let (mechanism, salt) = (Mechanism::Sha256, STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap());
        let verifier = Verifier::from_salted(mechanism, 4096, &salt, &mechanism.stretch("pencil", &salt, 4096));
        let greeting = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
        let challenge =
            Greeting::parse(greeting.as_bytes()).unwrap().challenge_with(verifier, "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let password = Password::new("user".into(), "pencil".into());
        let (proof, expected) = password.prove(mechanism, greeting, challenge.message.as_bytes()).unwrap();
        assert!(proof.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{proof}");
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(challenge.judge(proof.as_bytes()), Some(expected));
        assert!((0..proof.len()).all(|len| challenge.judge(&proof.as_bytes()[..len]).is_none()));
    }

    #[test]
    fn a_proof_serves_for_one_password_and_one_challenge() {
        for mechanism in Mechanism::BOTH {
            let (verifier, name) = (Verifier::new(mechanism, "rïght"), "a=2C,b");
            let (right, wrong) =
                (Password::new(name.into(), "rïght".into()), Password::new(name.into(), "wrong".into()));
            let greeting = right.greet();
            let [first, second] =
                [(); 2].map(|()| Greeting::parse(greeting.as_bytes()).unwrap().challenge(verifier.clone()));
            let proof =
                |by: &Password| by.prove(mechanism, &greeting, first.message.as_bytes()).unwrap().0.into_bytes();
            assert_eq!(first.greeting.user, name);
            assert!(first.judge(&proof(&right)).is_some());
            assert!(first.judge(&proof(&wrong)).is_none() && second.judge(&proof(&right)).is_none());
            assert!(verifier.accepts("rïght") && !verifier.accepts("wrong"));
        }
        assert!(Greeting::parse(b"n,a=admin,n=user,r=x").is_none());
    }
}
