//! Refuses the writes to one shard's mirrored partitions, or passes them on to the source.
//!
//! A forwarded write is acknowledged only when the mirror has copied it back, and it is committed here. So a write that
//! reaches the source too late for a promotion is never acknowledged, and its producer sends it again. No timer is involved.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchKind, Offset, PartitionId};
use abreast_storage::Batch;
use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::timeout_at;

use super::batches::{ProducerIds, is_copy_of};
use super::copier::Progress;
use super::read_own_batch;
use super::source::{Source, SourceError, Wanted};
use crate::broker::Broker;
use crate::metadata::{Image, Mirror, MirrorState, quoted};
use crate::replica::{Appended, MirroredWrite, ReplicaManager};

/// The source's errors that say something about the batch itself. After any other, the producer is told to try again.
const ERRORS_OF_BATCH: [ErrorCode; 7] = [
    ErrorCode::CorruptMessage,
    ErrorCode::MessageTooLarge,
    ErrorCode::InvalidRecord,
    ErrorCode::InvalidTimestamp,
    ErrorCode::OutOfOrderSequenceNumber,
    ErrorCode::InvalidProducerEpoch,
    ErrorCode::TopicAuthorizationFailed,
];

/// The batch has not been written, and every client sends it again.
fn try_again(cause: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::NotEnoughReplicas, cause)
}

/// The batch may have been written, and every client sends it again.
fn outcome_unknown(cause: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::NotEnoughReplicasAfterAppend, cause)
}

fn refuse(writes: impl IntoIterator<Item = MirroredWrite>, refusal: &Refusal) {
    writes.into_iter().for_each(|write| (write.reply)(Err(refusal.clone().into())));
}

/// Fails unless the write may be forwarded now.
fn admit(
    image: &Image,
    progress: &Progress,
    MirroredWrite { partition, request, .. }: &MirroredWrite,
) -> Result<(), Refusal> {
    let Some(&MirrorState::Copying { draining_until }) = image.mirrored.get(&partition.topic).map(|topic| &topic.state)
    else {
        return Err(try_again("the topic has just been promoted"));
    };
    let name = quoted(image.topic_name(*partition));
    let read_only =
        |reason: &str| Err(Refusal::new(ErrorCode::PolicyViolation, format!("the topic {name} is a mirror, {reason}")));
    if !image.mirror.as_ref().is_some_and(|mirror| mirror.options.forwards) {
        read_only("and takes no writes until `abreast mirror promote`")
    } else if request.checked.header.kind != BatchKind::Plain {
        read_only("and a transaction cannot be forwarded to its source")
    } else if draining_until > abreast_record::unix_millis(SystemTime::now()) {
        Err(try_again("the topic is being promoted"))
    } else if progress.watch(*partition).is_none() {
        Err(try_again("the mirror does not copy this partition now; see `abreast mirror status`"))
    } else if request.follows_refused_batch || request.deadline < Instant::now() {
        Err(try_again("the batch has waited for too long, or the batch before it was refused"))
    } else {
        Ok(())
    }
}

/// Runs for the life of the shard.
pub(super) async fn run(broker: Rc<Broker>, replicas: Rc<ReplicaManager>, progress: Rc<Progress>) {
    let mut forwarder = None::<Forwarder>;
    loop {
        let mut queues = BTreeMap::<PartitionId, VecDeque<MirroredWrite>>::new();
        for write in replicas.mirrored_writes.take().await {
            queues.entry(write.partition).or_default().push_back(write);
        }
        // Kafka takes one batch for each partition in a request. If that one is refused, so are those behind it.
        while !queues.is_empty() {
            let image = broker.image();
            queues.retain(|_, queue| {
                let admitted = queue.front().map(|first| admit(&image, &progress, first));
                admitted.is_some_and(|admitted| admitted.inspect_err(|refusal| refuse_first(queue, refusal)).is_ok())
            });
            let Some(mirror) = image.mirror.as_ref().filter(|_| !queues.is_empty()) else { break };
            if forwarder.as_ref().is_none_or(|forwarder| forwarder.mirror != *mirror) {
                let new = |source| Forwarder {
                    mirror: mirror.clone(),
                    source,
                    routes: BTreeMap::new(),
                    progress: progress.clone(),
                    replicas: replicas.clone(),
                };
                forwarder = Source::of_mirror(mirror).ok().map(new);
            }
            match &mut forwarder {
                Some(forwarder) => forwarder.forward_first(&image, ProducerIds(broker.cluster_id()), &mut queues).await,
                None => refuse(
                    std::mem::take(&mut queues).into_values().flatten(),
                    &try_again("the mirror cannot reach its source"),
                ),
            }
        }
    }
}

/// The writes behind the first are told to try again, unless no write at all is taken.
fn refuse_first(queue: &mut VecDeque<MirroredWrite>, refusal: &Refusal) {
    refuse(queue.pop_front(), refusal);
    let is_for_all = refusal.code() == ErrorCode::PolicyViolation;
    refuse(
        queue.drain(..),
        &if is_for_all { refusal.clone() } else { try_again("the batch before this one was refused") },
    );
}

/// One shard's client for writes to the source.
struct Forwarder {
    mirror: Arc<Mirror>,
    source: Source,
    /// Each partition's leader at the source. An entry is dropped after any error.
    routes: BTreeMap<PartitionId, (String, Wanted)>,
    progress: Rc<Progress>,
    replicas: Rc<ReplicaManager>,
}

impl Forwarder {
    async fn find_routes(&mut self, image: &Image, partitions: impl Iterator<Item = PartitionId>) {
        let missing: Vec<_> = partitions.filter(|id| !self.routes.contains_key(id)).collect();
        let names: Vec<_> =
            missing.iter().map(|&id| image.topic_name(id)).collect::<BTreeSet<_>>().into_iter().collect();
        if names.is_empty() {
            return;
        }
        let Ok(metadata) = self.source.metadata(Some(&names)).await else { return };
        for id in missing {
            let pinned = image.mirrored.get(&id.topic).map(|topic| topic.source_id);
            let topic = metadata
                .topics
                .get(image.topic_name(id))
                .filter(|topic| [Some(topic.id), Some([0; 16])].contains(&pinned));
            self.routes.extend(
                topic.and_then(|topic| topic.route(id.index)).map(|(leader, wanted)| (id, (leader.into(), wanted))),
            );
        }
    }

    /// Sends the first write of each queue, and takes it out. No queue may be empty.
    async fn forward_first(
        &mut self,
        image: &Image,
        ids: ProducerIds,
        queues: &mut BTreeMap<PartitionId, VecDeque<MirroredWrite>>,
    ) {
        self.find_routes(image, queues.keys().copied()).await;
        let mut by_leader = BTreeMap::<&str, (Vec<PartitionId>, Vec<(Wanted, &[u8])>)>::new();
        for (id, queue) in queues.iter_mut() {
            let Some((leader, wanted)) = self.routes.get(id) else { continue };
            let request = &mut queue[0].request;
            let mut header = request.checked.header;
            if let Some(producer) = &mut header.producer {
                producer.id = ids.at_source(producer.id);
                header.write(&mut request.bytes);
            }
            let (partitions, batches) = by_leader.entry(leader).or_default();
            partitions.push(*id);
            batches.push((wanted.clone(), &request.bytes));
        }
        let answers =
            join_all(by_leader.iter().map(|(leader, (_, batches))| self.source.produce(leader, batches))).await;
        let mut outcomes = BTreeMap::new();
        for ((partitions, _), answer) in by_leader.into_values().zip(answers) {
            match answer {
                Ok(answers) => {
                    outcomes.extend(partitions.into_iter().zip(answers.into_iter().map(|it| it.map_err(pass_on))))
                }
                Err(error) => {
                    outcomes.extend(partitions.into_iter().map(|id| (id, Err(outcome_unknown(format!("{error:#}"))))))
                }
            }
        }
        for (id, queue) in queues {
            match outcomes
                .remove(id)
                .unwrap_or_else(|| Err(try_again("the partition has no leader at the mirror's source")))
            {
                Ok((base_offset, append_time)) => queue
                    .pop_front()
                    .into_iter()
                    .for_each(|write| self.reply_when_copied(write, base_offset, append_time)),
                Err(refusal) => {
                    self.routes.remove(id);
                    refuse_first(queue, &refusal);
                }
            }
        }
    }

    fn reply_when_copied(
        &self,
        MirroredWrite { partition, request, reply }: MirroredWrite,
        base_offset: Offset,
        append_time: Option<i64>,
    ) {
        let end = base_offset.plus(request.checked.header.span.into());
        let (copied, deadline) = (self.progress.watch(partition), request.deadline);
        let replicas = self.replicas.clone();
        spawn_local(async move {
            let forwarded = Batch { header: request.checked.header, bytes: request.bytes.freeze() };
            let waiting = async {
                copied?.wait_for(|&copied| copied >= end).await.ok()?;
                // After an unclean election at the source, other records can have been copied to these offsets.
                let own = read_own_batch(&replicas, partition, base_offset).await?;
                is_copy_of(&own, &forwarded, base_offset).then_some(())
            };
            reply(match timeout_at(deadline.into(), waiting).await {
                Ok(Some(())) => Ok(Appended { base_offset, log_start: Offset(0), append_time }),
                _ => {
                    Err(outcome_unknown("the mirror's source has the batch, but the mirror has not copied it back")
                        .into())
                }
            })
        });
    }
}

fn pass_on(error: SourceError) -> Refusal {
    let code = ERRORS_OF_BATCH.into_iter().find(|code| code.number() == error.0);
    code.map_or_else(|| outcome_unknown(error), |code| Refusal::new(code, error))
}
