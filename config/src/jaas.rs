//! The part of Java's JAAS configuration that means something here: the users of Kafka's `PlainLoginModule`.

use std::collections::BTreeMap;
use std::str::FromStr;

use regex_lite::Regex;

use crate::Secret;

const PLAIN_MODULE: &str = "PlainLoginModule";

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is fixed")
}

/// Whether this configuration is only for mechanisms whose users Kafka keeps elsewhere, as Abreast does.
pub(crate) fn has_no_users(entry: &str) -> bool {
    !entry.contains(PLAIN_MODULE)
        && ["ScramLoginModule", "OAuthBearerLoginModule"].iter().any(|name| entry.contains(name))
}

/// Each `KafkaServer` section of a JAAS file, as the name and the value of the setting that means the same.
pub(crate) fn settings_in_file(text: &str) -> Vec<(String, String)> {
    let text = pattern(r#"("[^"]*")|//[^\n]*|/\*(?s:.*?)\*/"#).replace_all(text, "$1");
    let section = pattern(r#"(?:([\w-]+)\.)?KafkaServer\s*\{((?:"[^"]*"|[^}"])*)\}"#);
    let as_setting = |found: regex_lite::Captures| {
        let prefix = found.get(1).map_or(String::new(), |listener| format!("listener.name.{}.", listener.as_str()));
        (format!("{prefix}sasl.jaas.config"), found[2].to_owned())
    };
    section.captures_iter(&text).map(as_setting).collect()
}

/// The value of `sasl.jaas.config`: the password of each `user_NAME` option.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JaasUsers(BTreeMap<String, Secret>);

impl JaasUsers {
    pub fn password_of(&self, user: &str) -> Option<&str> {
        self.0.get(user).map(|password| password.0.as_str())
    }
}

impl FromStr for JaasUsers {
    type Err = ();

    /// Java gives a backslash a meaning of its own, so text that has one is refused.
    fn from_str(text: &str) -> Result<JaasUsers, ()> {
        if !text.contains(PLAIN_MODULE) || text.contains('\\') {
            return Err(());
        }
        let user =
            |(name, password): (String, String)| Some((name.strip_prefix("user_")?.to_owned(), Secret(password)));
        Ok(JaasUsers(options_in(text).into_iter().filter_map(user).collect()))
    }
}

/// The options of a login module, such as `username="ann"`, without those that are empty.
pub fn options_in(entry: &str) -> BTreeMap<String, String> {
    let option = pattern(r#"([^\s=;"']+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s;]+))"#);
    let as_pair = |found: regex_lite::Captures| {
        let value = found.iter().skip(2).flatten().next().filter(|value| !value.is_empty())?;
        Some((found[1].to_owned(), value.as_str().to_owned()))
    };
    option.captures_iter(entry).filter_map(as_pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_options_of_users_outside_comments_give_passwords() {
        let file = "// user_a=\"no\"\r\nKafkaClient { x.PlainLoginModule required user_b=\"no\"; };\n\
                    outside.KafkaServer {\n x.PlainLoginModule required password=\"user_c=no\"\n /* user_d=\"no\" */\n\
                    user_ann = \"a}//b\" user_bo=plain user_empty=\"\";\n};";
        let [(name, value)] = settings_in_file(file).try_into().unwrap();
        assert_eq!(name, "listener.name.outside.sasl.jaas.config");
        let users: JaasUsers = value.parse().unwrap();
        assert_eq!(
            (users.0.len(), users.password_of("ann"), users.password_of("bo")),
            (2, Some("a}//b"), Some("plain"))
        );
        assert_eq!("x.Krb5LoginModule required;".parse::<JaasUsers>(), Err(()));
    }
}
