//! Pins the bytes of every message, so that this build and every earlier release can read each other.
//!
//! `protocol-N.txt` has one line for each sample of the messages that protocol version N added: the sample's name, and
//! its whole frame in hex. `protocol-1.txt` was written by the code of release 0.1.0.
//!
//! To add a message to the newest protocol, give it a sample and then write that protocol's file again:
//!
//! ```text
//! cargo test -p abreast-net --test golden -- --ignored write_the_newest_protocol
//! ```
//!
//! When a protocol is released, raise [`NEWEST_RELEASED`]. Its file never changes after that.

mod enums;
mod numbers;
mod sample;
mod samples;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use abreast_net::hello::VERSIONS;

/// The newest protocol version that is part of a release.
const NEWEST_RELEASED: u16 = 1;
/// The kind of the controller's JSON messages, which the `abreast` crate declares.
const CONTROLLER_KIND: u16 = 20;
const FROZEN: &str = "A released message never changes: restore it, and add a new version of its kind instead.";

fn golden_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden")
}

fn file_name(protocol: u16) -> String {
    format!("protocol-{protocol}.txt")
}

/// The hex of each sample in a protocol's file, by the sample's name.
fn read_golden(protocol: u16) -> BTreeMap<String, String> {
    let mut golden = BTreeMap::new();
    for line in fs::read_to_string(golden_dir().join(file_name(protocol))).unwrap().lines() {
        let (name, hex) = line.split_once(' ').unwrap();
        assert!(golden.insert(name.to_owned(), hex.to_owned()).is_none(), "two samples are named {name}");
    }
    golden
}

fn write_golden(dir: &Path, protocol: u16) -> Result<(), String> {
    if protocol <= NEWEST_RELEASED {
        return Err(format!("protocol {protocol} is released, so its file is not written again. {FROZEN}"));
    }
    let text: String = samples::added_in(protocol).iter().map(|sample| sample.line() + "\n").collect();
    fs::write(dir.join(file_name(protocol)), text).map_err(|error| error.to_string())
}

/// What to do when a protocol's samples and its file differ.
fn remedy(protocol: u16) -> &'static str {
    if protocol <= NEWEST_RELEASED { FROZEN } else { "If that is intended, run the test write_the_newest_protocol." }
}

#[test]
fn samples_encode_to_the_golden_bytes() {
    for protocol in VERSIONS {
        let mut golden = read_golden(protocol);
        let remedy = remedy(protocol);
        for sample in samples::added_in(protocol) {
            let name = &sample.name;
            let hex = golden.remove(name).unwrap_or_else(|| panic!("{name} is new in protocol {protocol}. {remedy}"));
            assert_eq!(sample.line(), format!("{name} {hex}"), "the bytes of {name} have changed. {remedy}");
        }
        assert!(golden.is_empty(), "the samples {:?} are gone. {remedy}", golden.keys());
    }
}

#[test]
fn the_golden_bytes_decode_to_the_samples() {
    for protocol in VERSIONS {
        let golden = read_golden(protocol);
        for sample in samples::added_in(protocol) {
            let hex = golden.get(&sample.name).unwrap_or_else(|| panic!("{} has no golden bytes", sample.name));
            let byte_at = |index| u8::from_str_radix(&hex[index..index + 2], 16).unwrap();
            (sample.assert_decodes)(&(0..hex.len()).step_by(2).map(byte_at).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_message_is_sent_only_from_the_protocol_that_added_it() {
    for protocol in VERSIONS {
        for message in samples::added_in(protocol).into_iter().filter_map(|sample| sample.message) {
            for agreed in VERSIONS {
                let is_sent = message.frame.check_readable(agreed).is_ok();
                assert_eq!(is_sent, agreed >= protocol, "{} on a stream of version {agreed}", message.type_name);
            }
        }
    }
}

#[test]
fn every_message_has_a_sample_and_its_own_kind_and_version() {
    let mut types = BTreeMap::<(u16, u16), BTreeSet<&str>>::new();
    for message in VERSIONS.flat_map(samples::added_in).filter_map(|sample| sample.message) {
        types.entry((message.kind, message.version)).or_default().insert(message.type_name);
    }
    for ((kind, version), names) in &types {
        assert_eq!(names.len(), 1, "{names:?} share version {version} of kind {kind}");
        assert_ne!(*kind, CONTROLLER_KIND, "{names:?} has the kind of the controller's messages");
    }
    let sampled: Vec<u16> = types.keys().map(|&(kind, _)| kind).collect();
    assert_eq!(sampled, source::message_kinds(), "the kinds that have samples (left) are not those in src/ (right)");
}

#[test]
fn the_file_of_a_released_protocol_is_not_written() {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    for protocol in *VERSIONS.start()..=NEWEST_RELEASED {
        assert!(write_golden(dir, protocol).is_err_and(|error| error.contains("is released")));
    }
}

#[test]
#[ignore = "writes the golden file of the newest protocol"]
fn write_the_newest_protocol() {
    write_golden(&golden_dir(), *VERSIONS.end()).unwrap();
}
