//! An application that was written against the client crate of the first release. `tests/upgrade/run` builds it with
//! that crate, and it is also built with today's, to show that it still compiles. So it must use no later API.
//!
//! It logs in as `ann`, writes numbers to the topic `released`, and reads them back as a member of the group `released`.
//! When its standard input ends, it checks that it has read every number in order, and prints how many there were.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use abreast_client::{Acks, Client, Compression, Position, Record};
use futures_util::TryStreamExt;

const NAME: &str = "released";
const LAST: &str = "last";
const TIMEOUT: Duration = Duration::from_secs(120);

static STOP: AtomicBool = AtomicBool::new(false);

async fn write(client: &Client) -> Result<u64, Box<dyn Error>> {
    let producer = client.producer().acks(Acks::All).compression(Compression::Lz4).delivery_timeout(TIMEOUT).build();
    let mut count: u64 = 0;
    while !STOP.load(Relaxed) {
        let delivered = producer.send(NAME, Record::new(count.to_string()).header("from", NAME)).await?.await?;
        assert_eq!(delivered.offset.map(|offset| offset.0), Some(count));
        count += 1;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    producer.send(NAME, Record::new(LAST)).await?;
    producer.close().await?;
    Ok(count)
}

async fn read(client: &Client) -> Result<u64, Box<dyn Error>> {
    let consumer = client.consumer(NAME).group(NAME).start(Position::Beginning);
    let mut consumer = consumer.commit_interval(Duration::from_millis(100)).build().await?;
    let mut count: u64 = 0;
    while let Some(record) = consumer.try_next().await? {
        let value = record.value.unwrap_or_default();
        if value == LAST {
            break;
        }
        // After a rebalance, a member reads again from its last commit. It must never skip a record.
        assert!(record.offset.0 <= count && value == record.offset.0.to_string(), "{value:?} at {}", record.offset);
        count = count.max(record.offset.0 + 1);
    }
    consumer.close().await?;
    Ok(count)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let bootstrap = std::env::args().nth(1).ok_or("give the bootstrap addresses")?;
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        STOP.store(true, Relaxed);
    });
    let client = Client::builder(bootstrap).password("ann", "right").request_timeout(TIMEOUT).connect().await?;
    let (written, read) = tokio::try_join!(write(&client), read(&client))?;
    assert_eq!(read, written);
    let admin = client.admin();
    assert_eq!(admin.describe_topic(NAME).await?.partitions[0].high_watermark.map(|end| end.0), Some(written + 1));
    assert!(admin.describe_group(NAME).await?.members.is_empty());
    println!("{written}");
    Ok(())
}
