//! The types of the values that say how a listener's clients log in.

use std::str::FromStr;

use regex_lite::Regex;

/// One or more values, separated by commas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = ();

    fn from_str(text: &str) -> Result<List<T>, ()> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let items: Vec<T> = items.map(|item| item.parse().map_err(drop)).collect::<Result<_, _>>()?;
        if items.is_empty() { Err(()) } else { Ok(List(items)) }
    }
}

/// The value of `ssl.client.auth`: whether a client shows a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

impl FromStr for ClientAuth {
    type Err = ();

    fn from_str(text: &str) -> Result<ClientAuth, ()> {
        match &*text.to_ascii_lowercase() {
            "none" => Ok(ClientAuth::None),
            "requested" => Ok(ClientAuth::Requested),
            "required" => Ok(ClientAuth::Required),
            _ => Err(()),
        }
    }
}

/// The value of `ssl.enabled.protocols`. At least one of the two versions is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TlsVersions {
    pub tls_1_2: bool,
    pub tls_1_3: bool,
}

impl FromStr for TlsVersions {
    type Err = ();

    /// Old files of Kafka also list versions that Java itself no longer enables. They are passed over.
    fn from_str(text: &str) -> Result<TlsVersions, ()> {
        let List::<String>(names) = text.to_ascii_lowercase().parse()?;
        let is_known = names.iter().all(|name| ["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"].contains(&&**name));
        let [tls_1_2, tls_1_3] = ["tlsv1.2", "tlsv1.3"].map(|version| names.iter().any(|name| name == version));
        (is_known && (tls_1_2 || tls_1_3)).then_some(TlsVersions { tls_1_2, tls_1_3 }).ok_or(())
    }
}

/// The format of a keystore or a truststore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFormat {
    Pem,
    /// Java reads such a file under the type JKS too.
    Pkcs12,
}

impl FromStr for StoreFormat {
    type Err = ();

    fn from_str(text: &str) -> Result<StoreFormat, ()> {
        match &*text.to_ascii_uppercase() {
            "PEM" => Ok(StoreFormat::Pem),
            "PKCS12" | "JKS" => Ok(StoreFormat::Pkcs12),
            _ => Err(()),
        }
    }
}

/// A password or a secret. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

/// A way to log in on Kafka's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaslMechanism {
    ScramSha256,
    ScramSha512,
    Plain,
    OAuthBearer,
}

impl SaslMechanism {
    pub fn name(self) -> &'static str {
        match self {
            SaslMechanism::ScramSha256 => "SCRAM-SHA-256",
            SaslMechanism::ScramSha512 => "SCRAM-SHA-512",
            SaslMechanism::Plain => "PLAIN",
            SaslMechanism::OAuthBearer => "OAUTHBEARER",
        }
    }

    /// Whether the client sends something with which a listener on the network could log in too.
    pub fn sends_secret(self) -> bool {
        matches!(self, SaslMechanism::Plain | SaslMechanism::OAuthBearer)
    }
}

impl FromStr for SaslMechanism {
    type Err = ();

    fn from_str(text: &str) -> Result<SaslMechanism, ()> {
        use SaslMechanism::*;
        [ScramSha256, ScramSha512, Plain, OAuthBearer]
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(text))
            .ok_or(())
    }
}

/// Where an issuer's public keys are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    File(std::path::PathBuf),
    Url(String),
}

impl FromStr for KeySource {
    type Err = ();

    fn from_str(text: &str) -> Result<KeySource, ()> {
        match text.split_once(':').ok_or(())? {
            ("file", path) if path.starts_with('/') => {
                Ok(KeySource::File(format!("/{}", path.trim_start_matches('/')).into()))
            }
            ("http" | "https", rest) if rest.starts_with("//") => Ok(KeySource::Url(text.into())),
            _ => Err(()),
        }
    }
}

/// The value of `ssl.principal.mapping.rules`, which turns the subject of a certificate into the name of a user.
#[derive(Clone, Debug)]
pub struct PrincipalRules {
    text: String,
    rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
struct Rule {
    pattern: Regex,
    replacement: String,
    change_case: fn(&str) -> String,
}

impl PartialEq for PrincipalRules {
    fn eq(&self, other: &PrincipalRules) -> bool {
        self.text == other.text
    }
}

impl Eq for PrincipalRules {}

impl PrincipalRules {
    /// The user's name by the first rule that matches the whole subject. `None` if no rule matches.
    pub fn apply(&self, subject: &str) -> Option<String> {
        let rule = self.rules.iter().find(|rule| rule.pattern.is_match(subject))?;
        Some((rule.change_case)(&rule.pattern.replace(subject, &rule.replacement)))
    }
}

impl FromStr for PrincipalRules {
    type Err = ();

    fn from_str(text: &str) -> Result<PrincipalRules, ()> {
        let syntax =
            Regex::new(r"^\s*(?:DEFAULT|RULE:((?:\\.|[^\\/])*)/((?:\\.|[^\\/])*)/([LU]?))\s*(?:,|$)").map_err(drop)?;
        // In Java, `$1x` is group 1 and then `x`, and a backslash makes the next character plain.
        let java_reference = Regex::new(r"\$(\d)|\\(.)").map_err(drop)?;
        let convert = |found: &regex_lite::Captures| match found.get(1) {
            Some(group) => format!("${{{}}}", group.as_str()),
            None => found[2].replace('$', "$$"),
        };
        let mut rules = Vec::new();
        let mut rest = text;
        while rules.is_empty() || !rest.trim().is_empty() {
            let found = syntax.captures(rest).ok_or(())?;
            let part = |index, default| found.get(index).map_or(default, |part| part.as_str());
            // The pattern is first compiled alone, so that one such as `a)|(b` cannot get out of the brackets.
            let pattern = Regex::new(part(1, "(.*)")).and_then(|alone| Regex::new(&format!("^(?:{alone})$")));
            rules.push(Rule {
                pattern: pattern.map_err(drop)?,
                replacement: java_reference.replace_all(part(2, "$1"), convert).into_owned(),
                change_case: match part(3, "") {
                    "L" => str::to_lowercase,
                    "U" => str::to_uppercase,
                    _ => str::to_owned,
                },
            });
            rest = &rest[found[0].len()..];
        }
        Ok(PrincipalRules { text: text.into(), rules })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_names_the_user() {
        let rules = r"RULE:^CN=(.*?),OU=Apps,.*$/$1_app/L, RULE:CN=(\w{1,3})/a\/\$$1/U,RULE:OU=Apps/wrong/";
        let user = |rules: &str, subject| rules.parse::<PrincipalRules>().unwrap().apply(subject);
        assert_eq!(user(rules, "CN=Billing,OU=Apps,O=Shop").unwrap(), "billing_app");
        assert_eq!(user(rules, "CN=ann").unwrap(), "A/$ANN");
        assert_eq!(user(rules, "CN=anna,OU=Apps"), None);
        assert_eq!(user(&format!("{rules} , DEFAULT"), "CN=anna,OU=Apps").unwrap(), "CN=anna,OU=Apps");
        for bad in ["", "default", "RULE:a/b", "RULE:(/b/", "RULE:a)|(b/c/", "RULE:a/b/X", "DEFAULT DEFAULT"] {
            assert!(bad.parse::<PrincipalRules>().is_err(), "{bad}");
        }
    }
}
