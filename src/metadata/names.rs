//! Which names topics and users may have, patterns of names, and how a name from a client is shown in a message.

use abreast_net::{ErrorCode, Refusal};
use regex_lite::{Regex, RegexBuilder};

/// The longest name of a topic.
pub const MAX_NAME_LEN: usize = 249;
pub const MAX_TRANSACTIONAL_ID_LEN: usize = 4096;
pub const MAX_GROUP_NAME_LEN: usize = 4096;
const MAX_USER_NAME_LEN: usize = 255;
/// The limit on the memory of a compiled pattern. The time that a match takes grows with this size.
const MAX_PATTERN_BYTES: usize = 128 << 10;
/// The memory for a match is the pattern's size times its number of groups in brackets.
const MAX_PATTERN_GROUPS: usize = 100;
/// The user whose ACLs apply to a client that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// The count followed by the noun, such as `1 node` or `3 nodes`.
pub fn pluralize(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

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

/// A client's regular expression, which has to match a whole name.
pub struct NamePattern {
    regex: Regex,
    /// At most twice the size of the compiled pattern.
    bytes: usize,
}

impl NamePattern {
    pub fn new(pattern: &str) -> Result<NamePattern, Refusal> {
        let invalid = |cause: &dyn std::fmt::Display| {
            let message = format!("{} is not a regular expression that a node takes: {cause}", quoted(pattern));
            Refusal::new(ErrorCode::InvalidRegularExpression, message)
        };
        let compile = |pattern: &str, bytes| RegexBuilder::new(pattern).size_limit(bytes).build();
        // The pattern is first compiled alone, so that one such as `a)|(b` cannot get out of the brackets.
        if compile(pattern, MAX_PATTERN_BYTES).map_err(|error| invalid(&error))?.captures_len() > MAX_PATTERN_GROUPS + 1
        {
            return Err(invalid(&format_args!("it has more than {MAX_PATTERN_GROUPS} capturing groups")));
        }
        let whole = format!("^(?:{pattern})$");
        // The library does not tell a pattern's size, so it is found by trying.
        let mut sizes = (10..=MAX_PATTERN_BYTES.ilog2()).map(|power| 1 << power);
        let compiled = sizes.find_map(|bytes| Some(NamePattern { regex: compile(&whole, bytes).ok()?, bytes }));
        compiled.ok_or_else(|| invalid(&"it is too large"))
    }

    pub fn is_match(&self, name: &str) -> bool {
        self.regex.is_match(name)
    }

    /// A number that is proportional to the longest time that [`is_match`](Self::is_match) can take for this name.
    pub fn cost(&self, name: &str) -> usize {
        self.bytes * name.len()
    }
}
