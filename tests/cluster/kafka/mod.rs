//! Kafka's protocol, spoken by hand, for what no real client would do on demand. `tests/kafka/` has the real ones.

mod access;
mod compacted;
mod failover;
mod fairness;
mod fetch_sessions;
mod hostile;
mod listeners;
mod producers;
mod quotas;
mod replicas;
mod tokens;
mod tools;
mod transactions;

use std::io::{Read, Write};
use std::net::TcpStream;

use abreast_record::{BatchBuilder, ProducerStamp, Records};
use bytes::{Buf, Bytes};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use crate::harness::*;

struct Wire<S = TcpStream>(S);

impl Wire {
    fn to(cluster: &Cluster, node: u32) -> Wire {
        Wire(crate::credentials::connect(&cluster.address(node)))
    }
}

impl<S: Read + Write> Wire<S> {
    fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.0.write_all(&frame(version, request)).unwrap();
    }

    fn receive<R: Decodable + HeaderVersion>(&mut self, version: i16) -> R {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(len) as usize];
        self.0.read_exact(&mut frame).unwrap();
        let mut frame = Bytes::from(frame);
        ResponseHeader::decode(&mut frame, R::header_version(version)).unwrap();
        let response = R::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty());
        response
    }

    fn ask<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive(version)
    }

    fn write(&mut self, topic: &'static str, partition: i32, batch: Bytes) -> PartitionProduceResponse {
        self.ask(11, &produce(topic, partition, batch)).responses.remove(0).partition_responses.remove(0)
    }

    /// Reads until the node hangs up, and fails if it does not.
    fn until_closed(mut self) {
        if let Err(error) = std::io::copy(&mut self.0, &mut std::io::sink()) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
    }
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

fn frame<R: Request>(version: i16, request: &R) -> Vec<u8> {
    let mut body = Vec::new();
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    header.encode(&mut body, R::header_version(version)).and(request.encode(&mut body, version)).unwrap();
    framed(&body)
}

fn name(topic: &'static str) -> TopicName {
    TopicName(topic.into())
}

fn batch(value: &[u8], producer: Option<ProducerStamp>) -> Bytes {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(1000, None, Some(value), &[]);
    builder.finish(Compression::None, producer).freeze()
}

fn values(records: &Option<Bytes>) -> Vec<Bytes> {
    let (mut rest, mut values) = (records.clone().unwrap_or_default(), Vec::new());
    while !rest.is_empty() {
        let records = Records::open(&rest).unwrap();
        rest.advance(records.header().len);
        values.extend(records.map(|record| record.unwrap().value.unwrap()));
    }
    values
}

fn produce(topic: &'static str, partition: i32, batch: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
    let topic = TopicProduceData::default().with_name(name(topic)).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

/// By name, so for versions up to 12.
fn fetch(topic: &'static str, offsets: impl IntoIterator<Item = i64>) -> FetchRequest {
    let partitions = offsets.into_iter().zip(0..).map(|(offset, index)| {
        FetchPartition::default().with_partition(index).with_fetch_offset(offset).with_partition_max_bytes(i32::MAX)
    });
    let topic = FetchTopic::default().with_topic(name(topic)).with_partitions(partitions.collect());
    FetchRequest::default().with_min_bytes(1).with_max_wait_ms(60_000).with_topics(vec![topic])
}
