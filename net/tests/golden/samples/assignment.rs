//! Protocol 1: Kafka's consumer protocol, which group members send inside `JoinGroup` and `SyncGroup`.

use abreast_net::assignment::{Subscription, decode_assignment, encode_assignment};

use crate::sample::Sample;

pub fn samples() -> Vec<Sample> {
    let topics = ["orders", "payments-eu"];
    let subscription = Subscription { topics: topics.map(String::from).into(), owned: Vec::new(), generation: -1 };
    let assignment = vec![("orders".to_owned(), vec![11, 12]), ("payments-eu".to_owned(), vec![13])];
    vec![
        Sample::embedded("consumer.subscription", subscription, Subscription::encode(&topics), Subscription::decode),
        Sample::embedded("consumer.assignment", assignment.clone(), encode_assignment(&assignment), decode_assignment),
        Sample::embedded("consumer.assignment.empty", Vec::new(), encode_assignment(&Vec::new()), decode_assignment),
    ]
}
