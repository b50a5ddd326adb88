//! Kafka's consumer protocol: the subscriptions and assignments that the members of a group exchange through their
//! coordinator. Later versions only add fields at the end, so every version can be read. No input makes a function here
//! panic.

use bytes::{Buf, BufMut};

use crate::groups::ByTopic;

/// The longest list that is decoded. No cluster has more topics than this, and no topic has more partitions.
const MAX_ITEMS: i32 = 100_000;

/// A member's metadata in `JoinGroup`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subscription {
    pub topics: Vec<String>,
    /// The partitions that a cooperative member keeps reading while the group rebalances.
    pub owned: ByTopic<i32>,
    /// The generation in which the member was assigned `owned`, or -1.
    pub generation: i32,
}

impl Subscription {
    /// Encodes the subscription of a member that gives up all its partitions before it joins.
    pub fn encode(topics: &[&str]) -> Vec<u8> {
        encode_v0(|out| put_list(out, topics, |out, topic| put_string(out, topic)))
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Subscription> {
        let input = &mut bytes;
        let version = input.try_get_i16().ok()?;
        let topics = take_list(input, take_string)?;
        let mut subscription = Subscription { topics, owned: Vec::new(), generation: -1 };
        if version >= 1 {
            let user_data = input.try_get_i32().ok()?;
            input.split_off(..user_data.max(0) as usize)?;
            // Some clients send version 1 but leave this field out.
            subscription.owned = take_partitions(input).unwrap_or_default();
        }
        if version >= 2 {
            subscription.generation = input.try_get_i32().unwrap_or(-1);
        }
        Some(subscription)
    }
}

/// Encodes a member's assignment for `SyncGroup`.
pub fn encode_assignment(partitions: &ByTopic<i32>) -> Vec<u8> {
    encode_v0(|out| {
        put_list(out, partitions, |out, (topic, indexes)| {
            put_string(out, topic);
            put_list(out, indexes, |out, &index| out.put_i32(index));
        })
    })
}

/// Decodes a member's assignment. Empty input means no partitions.
pub fn decode_assignment(bytes: &[u8]) -> Option<ByTopic<i32>> {
    if bytes.is_empty() { Some(Vec::new()) } else { take_partitions(&mut bytes.get(2..)?) }
}

/// Whether an assignor has put data of its own after the partitions of this assignment.
pub fn has_user_data(assignment: &[u8]) -> bool {
    let input = &mut assignment.get(2..).unwrap_or_default();
    take_partitions(input).is_some() && input.try_get_i32().is_ok_and(|len| len > 0)
}

/// Writes version 0, then the content, then null user data.
fn encode_v0(content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = vec![0, 0];
    content(&mut out);
    out.put_i32(-1);
    out
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    out.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(out, item));
}

fn take_string(input: &mut &[u8]) -> Option<String> {
    let len = usize::from(input.try_get_u16().ok().filter(|&len| len > 0)?);
    Some(str::from_utf8(input.split_off(..len)?).ok()?.to_owned())
}

/// The list grows as items are read, so a false count cannot cause a large allocation.
fn take_list<T>(input: &mut &[u8], take: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..input.try_get_i32().ok().filter(|&count| count <= MAX_ITEMS)?).map(|_| take(input)).collect()
}

fn take_partitions(input: &mut &[u8]) -> Option<ByTopic<i32>> {
    take_list(input, |input| Some((take_string(input)?, take_list(input, |input| input.try_get_i32().ok())?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_kafkas_and_no_prefix_of_them_panics() {
        let assignment = vec![("t".to_owned(), vec![2])];
        assert_eq!(Subscription::encode(&["t"]), b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff");
        assert_eq!(encode_assignment(&assignment), b"\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\xff\xff\xff\xff");
        assert_eq!(decode_assignment(&encode_assignment(&assignment)), Some(assignment.clone()));

        let version_3 = b"\0\x03\0\0\0\x01\0\x01t\0\0\0\x02hi\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\0\0\0\x07\xff\xff";
        let expected = Subscription { topics: vec!["t".into()], owned: assignment, generation: 7 };
        assert_eq!(Subscription::decode(version_3), Some(expected));
        assert!((0..15).all(|len| Subscription::decode(&version_3[..len]).is_none()));
        assert_eq!(decode_assignment(b"\0\0\x7f\xff\xff\xff"), None);
    }
}
