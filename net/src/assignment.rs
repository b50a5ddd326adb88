//! What the members of a consumer group tell each other through their coordinator, in Kafka's encoding. Later
//! versions only add fields at the end, so any version can be read. No function here panics on any bytes.

use bytes::{Buf, BufMut};

use crate::groups::ByTopic;

/// No cluster has more topics, and no topic more partitions.
const MAX_ITEMS: i32 = 100_000;

/// A member's metadata in `JoinGroup`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subscription {
    pub topics: Vec<String>,
    /// What a cooperative member goes on reading while the group rebalances.
    pub owned: ByTopic<i32>,
    /// In which it was given them, or -1.
    pub generation: i32,
}

impl Subscription {
    /// Of a member that gives up all its partitions before it joins.
    pub fn encode(topics: &[&str]) -> Vec<u8> {
        versioned(|out| put_list(out, topics, |out, topic| put_text(out, topic)))
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Subscription> {
        let input = &mut bytes;
        let (version, topics) = (input.try_get_i16().ok()?, take_list(input, take_text)?);
        let mut subscription = Subscription { topics, owned: Vec::new(), generation: -1 };
        if version >= 1 {
            let user_data = input.try_get_i32().ok()?;
            input.split_off(..user_data.max(0) as usize)?;
            // Some clients name this version and then leave the field out.
            subscription.owned = take_partitions(input).unwrap_or_default();
        }
        if version >= 2 {
            subscription.generation = input.try_get_i32().unwrap_or(-1);
        }
        Some(subscription)
    }
}

/// A member's share in `SyncGroup`.
pub fn encode_share(partitions: &ByTopic<i32>) -> Vec<u8> {
    versioned(|out| {
        put_list(out, partitions, |out, (topic, indexes)| {
            put_text(out, topic);
            put_list(out, indexes, |out, &index| out.put_i32(index));
        })
    })
}

/// No bytes at all stand for no partitions.
pub fn decode_share(bytes: &[u8]) -> Option<ByTopic<i32>> {
    if bytes.is_empty() { Some(Vec::new()) } else { take_partitions(&mut bytes.get(2..)?) }
}

/// Version 0, the content, and no user data.
fn versioned(content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = vec![0, 0];
    content(&mut out);
    out.put_i32(-1);
    out
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    out.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(out, item));
}

fn take_text(input: &mut &[u8]) -> Option<String> {
    let len = usize::from(input.try_get_u16().ok().filter(|&len| len > 0)?);
    Some(str::from_utf8(input.split_off(..len)?).ok()?.to_owned())
}

/// Memory is taken as items are read, and never on the word of the count.
fn take_list<T>(input: &mut &[u8], take: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..input.try_get_i32().ok().filter(|&count| count <= MAX_ITEMS)?).map(|_| take(input)).collect()
}

fn take_partitions(input: &mut &[u8]) -> Option<ByTopic<i32>> {
    take_list(input, |input| Some((take_text(input)?, take_list(input, |input| input.try_get_i32().ok())?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_kafkas_and_no_prefix_of_them_panics() {
        let share = vec![("t".to_owned(), vec![2])];
        assert_eq!(Subscription::encode(&["t"]), b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff");
        assert_eq!(encode_share(&share), b"\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\xff\xff\xff\xff");
        assert_eq!(decode_share(&encode_share(&share)), Some(share.clone()));

        let third = b"\0\x03\0\0\0\x01\0\x01t\0\0\0\x02hi\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\0\0\0\x07\xff\xff";
        let expected = Subscription { topics: vec!["t".into()], owned: share, generation: 7 };
        assert_eq!(Subscription::decode(third), Some(expected));
        assert!((0..15).all(|len| Subscription::decode(&third[..len]).is_none()));
        assert_eq!(decode_share(b"\0\0\x7f\xff\xff\xff"), None);
    }
}
