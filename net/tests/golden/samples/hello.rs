//! Protocol 1: the refusal, the hello and the login.

use abreast_net::hello::{Hello, HelloReply, LoginReply, LoginStep, NodeIdentity};
use abreast_net::scram::Mechanism;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{ClusterId, NodeEpoch, NodeId};

use super::Variants;
use crate::sample::Sample;

pub fn mechanisms() -> Variants<Mechanism> {
    vec![("sha256", Mechanism::Sha256), ("sha512", Mechanism::Sha512)]
}

pub fn samples() -> Vec<Sample> {
    let cluster = ClusterId(0x0102_0304_0506_0708);
    let claim = NodeIdentity { cluster, node: NodeId(14), epoch: NodeEpoch(15) };
    let mut samples = vec![
        Sample::frame("refusal", Refusal::new(ErrorCode::LogTruncated, "the cause, and the remedy")),
        Sample::frame("refusal.unknown_code", Refusal::new(ErrorCode::Unknown, "short")),
        Sample::frame("hello.node", Hello { oldest_version: 11, newest_version: 12, purpose: 13, claim: Some(claim) }),
        Sample::frame("hello.client", Hello { oldest_version: 11, newest_version: 12, purpose: 13, claim: None }),
        Sample::frame("hello.reply", HelloReply { version: 11, cluster, node: NodeId(12) }),
        Sample::compared_by("login", LoginStep(b"n,,n=user,r=nonce".into()), b"", |step| step.0),
    ];
    samples.extend(mechanisms().into_iter().map(|(name, mechanism)| {
        let reply = LoginReply(mechanism, b"r=nonce,s=c2FsdA==,i=4096".into());
        Sample::compared_by(format!("login.reply.{name}"), reply, b"", |reply| (reply.0, reply.1))
    }));
    samples
}
