//! Reads the crate's source, so that a message or an enum that has no sample is noticed.

use std::fs;
use std::path::{Path, PathBuf};

/// Every line under `src/`, without its indentation.
fn lines() -> Vec<String> {
    let mut lines = Vec::new();
    let mut paths: Vec<PathBuf> = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src")];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            lines.extend(fs::read_to_string(path).unwrap().lines().map(|line| line.trim().to_owned()));
        }
    }
    lines
}

/// The kind of every message, in order. A kind appears once for each of its versions.
pub fn message_kinds() -> Vec<u16> {
    let mut kinds = Vec::new();
    let mut is_in_requests = false;
    for line in lines() {
        let parse = |number: &str| -> u16 { number.parse().unwrap_or_else(|_| panic!("no kind is found in `{line}`")) };
        if line.starts_with("requests!") || line == "}" {
            is_in_requests = line != "}";
        } else if is_in_requests && line.contains("=>") {
            let request = parse(line.split(':').next().unwrap());
            kinds.extend([request, request + 1]);
        } else if let Some(value) = line.strip_prefix("const KIND: u16 = ").filter(|value| !value.starts_with('$')) {
            kinds.push(parse(value.trim_end_matches(';')));
        }
    }
    kinds.sort();
    kinds
}

/// The name of every public enum.
pub fn enum_names() -> Vec<String> {
    let name = |line: &String| Some(line.strip_prefix("pub enum ")?.split([' ', '<']).next()?.to_owned());
    lines().iter().filter_map(name).collect()
}
