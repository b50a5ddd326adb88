//! One shard's request streams to the shards of other nodes. Many requests share a stream at the same time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::rpc::{Caller, Request};
use abreast_net::{Dialer, NetError};
use abreast_record::{NodeEpoch, NodeId};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::NodeShared;
use crate::metadata::NodeInfo;

/// After a request has had no reply for this long, the next request opens a new stream.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The stream to one shard of one process. The first request that needs it opens it.
type SharedStream = (NodeEpoch, Rc<OnceCell<Caller>>);

/// It owns a stream to each shard that has been called, by node and shard.
pub(super) struct ShardCallers {
    identity: NodeIdentity,
    dialer: Dialer,
    streams: RefCell<BTreeMap<(NodeId, usize), SharedStream>>,
}

impl ShardCallers {
    pub fn new(shared: &NodeShared) -> ShardCallers {
        ShardCallers { identity: shared.identity(), dialer: shared.dialer(), streams: RefCell::default() }
    }

    pub async fn call<R: Request>(&self, node: &NodeInfo, shard: usize, request: &R) -> Result<R::Reply, NetError> {
        let key = (node.id, shard);
        let stream = {
            let mut streams = self.streams.borrow_mut();
            let (epoch, stream) = streams.entry(key).or_default();
            if std::mem::replace(epoch, node.epoch) != node.epoch || stream.get().is_some_and(Caller::is_closed) {
                *stream = Rc::default();
            }
            stream.clone()
        };
        let open = async || {
            let connection = self.dialer.connect(&node.shards[shard], Some(node.id)).await?;
            Ok::<_, NetError>(Caller::spawn(hello::open(&connection, Purpose::Requests, Some(self.identity)).await?.0))
        };
        let calling = async { stream.get_or_try_init(open).await?.call(request).await };
        timeout(CALL_TIMEOUT, calling).await.unwrap_or_else(|_| {
            self.streams.borrow_mut().retain(|_, (_, other)| !Rc::ptr_eq(other, &stream));
            Err(NetError::Lost(format!("node {} did not answer", node.id)))
        })
    }
}
