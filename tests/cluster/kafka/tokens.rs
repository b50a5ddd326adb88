//! Logins with OAUTHBEARER, against an issuer on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use super::access::{Secured, dial};
use super::*;

impl Cluster {
    /// Restarts node 1, so that it also takes the tokens that `shop` issues for `kafka`.
    pub async fn take_tokens(&mut self, jwks: &str, settings: &[(&str, &str)]) {
        let common = [
            ("sasl.enabled.mechanisms", "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN,OAUTHBEARER"),
            ("sasl.oauthbearer.jwks.endpoint.url", jwks),
            ("sasl.oauthbearer.expected.issuer", "shop"),
            ("sasl.oauthbearer.expected.audience", "other,kafka"),
        ];
        self.restart_with(1, &[&common, settings].concat()).await;
    }
}

struct Key {
    id: &'static str,
    private: EncodingKey,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// The claims of a good token for `ann`, with these changes. `null` removes a claim.
fn claims(changes: Value) -> Value {
    let mut claims = json!({"iss": "shop", "aud": ["kafka"], "sub": "ann", "exp": now() + 3600});
    let all = claims.as_object_mut().unwrap();
    all.extend(changes.as_object().unwrap().clone());
    all.retain(|_, value| !value.is_null());
    claims
}

impl Key {
    fn new(id: &'static str) -> Key {
        Key {
            id,
            private: EncodingKey::from_ec_der(
                &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
            ),
        }
    }

    fn public(&self) -> Value {
        let mut key = Jwk::from_encoding_key(&self.private, Algorithm::ES256).unwrap();
        key.common.key_id = Some(self.id.into());
        serde_json::to_value(key).unwrap()
    }

    fn sign(&self, changes: Value) -> String {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.id.into());
        jsonwebtoken::encode(&header, &claims(changes), &self.private).unwrap()
    }
}

/// Serves whatever `page` holds. Returns the URL.
fn serve(page: Arc<Mutex<Value>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/keys", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let page = page.lock().unwrap().to_string();
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{page}", page.len());
        }
    });
    url
}

impl Secured {
    fn log_in_by_token(&mut self, token: &str) -> SaslAuthenticateResponse {
        self.log_in_with("OAUTHBEARER", &format!("n,,\x01auth=Bearer {token}\x01extension=1\x01\x01"))
    }
}

async fn cluster_with(keys: Value, settings: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::with_secrets().await;
    cluster.admin.add_acls([Acl::allow("ann", Operation::Read, Resource::topic("secret"))]).await.unwrap();
    std::fs::write(cluster.file("jwks.json"), format!("\u{feff}{}", json!({"keys": keys}))).unwrap();
    cluster.take_tokens(&format!("file://{}", cluster.file("jwks.json").display()), settings).await;
    cluster
}

#[tokio::test]
async fn only_a_signed_token_for_this_audience_and_time_logs_in() {
    let key = Key::new("one");
    let shared_secret = json!({"kty": "oct", "kid": "shared", "k": "c2VjcmV0"});
    let cluster = cluster_with(json!([{"kty": "unknown"}, shared_secret, key.public()]), &[]).await;
    let mut wire = dial(&cluster, None);
    assert!((3_000_000..=3_630_000).contains(&wire.log_in_by_token(&key.sign(json!({}))).session_lifetime_ms));
    assert_eq!(values(&wire.ask(12, &fetch("secret", [0])).responses[0].partitions[0].records), ["0"]);
    assert_eq!(wire.write("secret", 0, batch(b"forged", None)).error_code, 29);

    let with_secret = |id: &str| {
        let mut header = Header::new(Algorithm::HS256);
        header.kid = Some(id.into());
        jsonwebtoken::encode(&header, &claims(json!({})), &EncodingKey::from_secret(b"secret").unwrap()).unwrap()
    };
    let unsigned = [json!({"alg": "none", "kid": "one"}), claims(json!({}))]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let bad_tokens = [
        (key.sign(json!({"iss": "another"})), "iss is not"),
        (key.sign(json!({"iss": null})), "no iss"),
        (key.sign(json!({"aud": "another"})), "aud has none"),
        (key.sign(json!({"aud": null})), "no aud"),
        (key.sign(json!({"exp": now() - 60})), "has expired"),
        (key.sign(json!({"exp": null})), "no exp"),
        (key.sign(json!({"nbf": now() + 600})), "not valid yet"),
        (key.sign(json!({"sub": null})), "no text in its claim"),
        (key.sign(json!({"sub": "ANONYMOUS"})), "cannot name a user"),
        (Key::new("one").sign(json!({})), "that the issuer has signed"),
        (Key::new("two").sign(json!({})), "no key with the token's kid"),
        (with_secret("one"), "that the issuer has signed"),
        (with_secret("shared"), "no key with the token's kid"),
        (unsigned.join(".") + ".", "that the issuer has signed"),
    ];
    for (token, cause) in &bad_tokens {
        let mut wire = dial(&cluster, None);
        let response = wire.log_in_by_token(token);
        assert!(
            response.error_code == 58 && response.error_message.as_ref().unwrap().contains(cause),
            "{cause}: {response:?}"
        );
        assert!(wire.is_ignored(&frame(12, &fetch("secret", [0]))));
    }
    let log = cluster.log(1);
    assert!(log.contains("with a token failed: the token has expired") && !log.contains("eyJ"));
}

#[tokio::test]
async fn a_new_key_is_found_at_once_and_a_withdrawn_one_ends_but_not_with_an_outage() {
    let (old, new) = (Key::new("old"), Key::new("new"));
    let page = Arc::new(Mutex::new(json!({"keys": [old.public()]})));
    let mut cluster = Cluster::with_secrets().await;
    cluster.take_tokens(&serve(page.clone()), &[]).await;
    let code = |cluster: &Cluster, key: &Key| dial(cluster, None).log_in_by_token(&key.sign(json!({}))).error_code;
    assert_eq!([code(&cluster, &old), code(&cluster, &new)], [0, 58]);
    *page.lock().unwrap() = json!({"keys": [old.public(), new.public()]});
    eventually(async || holds(code(&cluster, &new), |&code| code == 0)).await;

    cluster.restart_with(1, &[("sasl.oauthbearer.jwks.endpoint.refresh.ms", "1")]).await;
    assert_eq!(code(&cluster, &old), 0);
    *page.lock().unwrap() = json!({"keys": [new.public()]});
    eventually(async || holds(code(&cluster, &old), |&code| code == 58)).await;
    *page.lock().unwrap() = json!("out of order");
    let has_noticed = || {
        assert_eq!(code(&cluster, &new), 0);
        holds(cluster.log(1), |log| log.contains("this is not a JWKS"))
    };
    eventually(async || has_noticed()).await;
}

#[tokio::test]
async fn a_connection_outlives_its_token_only_by_logging_in_again_as_the_same_user() {
    let key = Key::new("one");
    let cluster = cluster_with(json!([key.public()]), &[("sasl.oauthbearer.clock.skew.seconds", "0")]).await;
    let expiry = now() + 5;
    let [mut renewed, mut lapsed, mut other_user] = [(); 3].map(|()| {
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in_by_token(&key.sign(json!({"exp": expiry}))).error_code, 0);
        wire
    });
    assert_eq!(other_user.log_in_by_token(&key.sign(json!({"sub": "admin"}))).error_code, 58);
    tokio::time::sleep(Duration::from_secs((expiry + 1).saturating_sub(now()))).await;
    assert_eq!(renewed.log_in_by_token(&key.sign(json!({}))).error_code, 0);
    let read = frame(12, &fetch("secret", [0]));
    assert_eq!([&mut renewed, &mut lapsed, &mut other_user].map(|wire| wire.is_ignored(&read)), [false, true, true]);
}
