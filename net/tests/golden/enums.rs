//! Checks that no released enum gains a variant, and that the samples hold every variant.
//!
//! A new variant at the end of an enum may leave the bytes of every sample as they are. An older node would still
//! refuse it as malformed.

use std::any::type_name;
use std::collections::BTreeSet;

use abreast_net::access::ResourceKind;
use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::ArenaHandle;

use crate::samples::{Variants, admin, api, groups, hello, peer, quotas};
use crate::{FROZEN, source};

/// The public enums that rkyv does not encode. `numbers.rs` pins the first two.
const NOT_ARCHIVED: [&str; 6] = ["Purpose", "ErrorCode", "NetError", "Transport", "SendHalf", "ReceiveHalf"];

/// Asserts that the enum has exactly `count` variants and that `values` holds them all. Returns the enum's name.
fn assert_variants<T>(count: u8, values: Variants<T>) -> &'static str
where
    T: rkyv::Archive<Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>>>,
    T: for<'a> rkyv::Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, BoxedError>>,
{
    let name = type_name::<T>().rsplit("::").next().unwrap();
    // rkyv puts the root value at the end of the bytes, and an enum starts with its tag.
    let size = size_of::<T::Archived>();
    let tag = |(_, value): &(&str, T)| {
        let bytes = rkyv::api::high::to_bytes_in::<_, BoxedError>(value, Vec::new()).unwrap();
        bytes[bytes.len() - size]
    };
    let tags: BTreeSet<u8> = values.iter().map(tag).collect();
    assert_eq!(tags, (0..count).collect(), "the samples of {name} do not have the released tags. {FROZEN}");

    let mut next_variant = vec![0; size];
    next_variant[0] = count;
    // The tag itself must be refused. Any other error would be about the fields of a variant that exists.
    let error = rkyv::access::<T::Archived, BoxedError>(&next_variant).err().map(|error| error.to_string());
    let expected = format!("invalid discriminant '{count}' for enum 'Archived{name}'");
    assert!(error.is_some_and(|error| error.contains(&expected)), "{name} has gained a variant. {FROZEN}");
    name
}

#[test]
fn no_released_enum_gains_a_variant() {
    let checked = [
        assert_variants(2, hello::mechanisms()),
        assert_variants(3, peer::follower_messages()),
        assert_variants(5, peer::leader_messages()),
        assert_variants(3, api::acks()),
        assert_variants(5, api::offset_queries()),
        assert_variants(11, admin::changes()),
        assert_variants(6, admin::plans()),
        assert_variants(4, admin::node_states()),
        assert_variants(11, admin::operations()),
        // The fourth kind came with protocol 2. A node leaves such ACLs out of its replies in protocol 1, and takes them
        // only once every node can read them.
        assert_variants(4, [admin::resource_kinds(), vec![("id", ResourceKind::TransactionalId)]].concat()),
        assert_variants(5, groups::group_states()),
        assert_variants(2, groups::join_replies()),
        assert_variants(2, quotas::names()),
    ];
    for name in source::enum_names() {
        let is_listed = checked.contains(&name.as_str()) || NOT_ARCHIVED.contains(&name.as_str());
        assert!(is_listed, "add the enum {name} to this test, or to NOT_ARCHIVED if no message holds it");
    }
}
