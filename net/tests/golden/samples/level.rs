//! Protocol 2: releases and feature levels.

use abreast_net::level::*;
use abreast_record::NodeId;

use crate::sample::Sample;

pub fn samples() -> Vec<Sample> {
    let release = Release { version: "1.2.3".into(), lowest_level: FeatureLevel(21), highest_level: FeatureLevel(22) };
    let nodes = vec![(NodeId(13), Some(release.clone())), (NodeId(14), None)];
    vec![
        Sample::frame("release", GetRelease),
        Sample::frame("release.reply", release),
        Sample::frame("releases", GetReleases),
        Sample::frame("releases.reply", Releases { version: 11, level: FeatureLevel(12), nodes }),
        Sample::frame("raise_level", RaiseLevel { level: FeatureLevel(11), timeout: 12 }),
        Sample::frame("raise_level.reply", LevelRaised { version: 11 }),
    ]
}
