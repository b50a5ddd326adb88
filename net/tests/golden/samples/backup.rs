//! Protocol 2: export, import and the mirror.

use abreast_net::backup::*;
use abreast_net::mirror::*;

use crate::sample::Sample;

pub fn samples() -> Vec<Sample> {
    let settings = |name: &str| vec![(name.to_owned(), "12".to_owned())];
    let topic =
        ExportedTopic { name: "orders".into(), partitions: 13, replication_factor: 14, settings: settings("a") };
    let exported = ExportedMetadata {
        version: 11,
        settings: settings("b"),
        topics: vec![topic],
        users: vec![("ann".into(), Vec::new())],
        group_settings: vec![("billing".into(), settings("c"))],
    };
    let edits = vec![("a".into(), Some("12".into())), ("b".into(), None)];
    vec![
        Sample::frame("mirror", MirrorRequest(b"\"Status\"".into())),
        Sample::frame("mirror.reply", MirrorReply { version: 11, json: b"null".into() }),
        Sample::frame("export_metadata", ExportMetadata),
        Sample::frame("export_metadata.reply", exported),
        Sample::frame(
            "alter_group_settings",
            AlterGroupSettings { group: "billing".into(), settings: edits, timeout: 11 },
        ),
        Sample::frame("alter_group_settings.reply", GroupSettingsAltered { version: 11 }),
    ]
}
