//! Which names topics and users may have, and how a name from a client is shown in a message.

use abreast_net::{ErrorCode, Refusal};

/// The longest name of a topic.
pub const MAX_NAME_LEN: usize = 249;
const MAX_USER_NAME_LEN: usize = 255;
/// The user whose ACLs apply to a client that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// A name in quotes, with control characters escaped. A long name is shortened.
pub fn quoted(name: &str) -> String {
    let mut quoted = format!("{:?}", name.chars().take(60).collect::<String>());
    if name.chars().nth(60).is_some() {
        quoted += "...";
    }
    quoted
}

pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let problem = match name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"._-".contains(c)) {
        Some(c) => format!("it has {c:?}; use ASCII letters, digits, '.', '_' and '-'"),
        None if name.is_empty() => "it is empty".into(),
        None if name == "." || name == ".." => "\".\" and \"..\" are reserved".into(),
        None if name.len() > MAX_NAME_LEN => {
            format!("it has {} characters, and the limit is {MAX_NAME_LEN}", name.len())
        }
        None => return Ok(()),
    };
    Err(Refusal::new(ErrorCode::InvalidTopic, format!("{} cannot name a topic: {problem}", quoted(name))))
}

pub fn check_user_name(name: &str) -> Result<(), String> {
    let problem = if !(1..=MAX_USER_NAME_LEN).contains(&name.len()) {
        format!("a name has from 1 to {MAX_USER_NAME_LEN} bytes")
    } else if name.contains(char::is_control) || name.trim() != name {
        "it has a control character, or a space at one end".into()
    } else if [ANONYMOUS, abreast_net::access::WILDCARD].contains(&name) {
        "it is reserved".into()
    } else {
        return Ok(());
    };
    Err(format!("{} cannot name a user: {problem}", quoted(name)))
}
