//! What the machine allows for the bytes of `produce`, with no protocol at all.
//!
//! A record crosses loopback three times, sealed and opened each time. It is summed four times, by the producer and by
//! each node, and written three times. Here each thread does that to one batch after another. It writes past
//! the page cache, which is the cheapest way, and there are enough threads for the cores not to wait for the disk.

use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use nix::fcntl::{FallocateFlags, fallocate};

use crate::cluster::{Native, Shape, Topic};
use crate::load::{Client, Load};
use crate::rig::Rig;
use crate::trial::Trial;
use crate::{host, warm};

const BLOCK: usize = 4096;
const PACKET: usize = 15 * BLOCK;
const LANES_PER_CORE: usize = 4;
const TAG: usize = 16;
const BATCH: usize = 8 * PACKET;
const RESERVED_BYTES: i64 = 512 << 20;
const COPIES: usize = 3;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Steps {
    loopback: bool,
    cipher: bool,
    crc: bool,
    disk: bool,
}

const NONE: Steps = Steps { loopback: false, cipher: false, crc: false, disk: false };
const ALL: Steps = Steps { loopback: true, cipher: true, crc: true, disk: true };

/// Returns how many bytes of records it moved between `from` and `until`.
fn lane(steps: Steps, files: &[File], from: Instant, until: Instant) -> anyhow::Result<usize> {
    let (mut memory, mut sealed, mut secret) = (vec![0; BATCH + BLOCK], vec![0; PACKET + TAG], [0; 16]);
    let padding = memory.as_ptr().addr().wrapping_neg() % BLOCK;
    let batch = &mut memory[padding..][..BATCH];
    fastrand::fill(batch);
    fastrand::fill(&mut secret);
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &secret).map_err(|_| anyhow!("no key"))?);
    let nonce = || Nonce::assume_unique_for_key([0; 12]);
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.connect(socket.local_addr()?)?;
    socket.set_read_timeout(Some(SECOND))?;

    let (mut moved, mut now) = (0, Instant::now());
    while now < until {
        if steps.crc {
            black_box(abreast_record::crc32c(black_box(batch)));
        }
        for mut file in files {
            for packet in batch.chunks_mut(PACKET) {
                if steps.cipher {
                    let (body, tag) = sealed.split_at_mut(PACKET);
                    key.seal_in_place_scatter(nonce(), Aad::empty(), body, &[], tag)
                        .map_err(|_| anyhow!("cannot seal"))?;
                }
                if steps.loopback {
                    let wire = if steps.cipher { &mut sealed[..] } else { packet };
                    ensure!(socket.send(wire)? == socket.recv(wire)?, "a packet was cut short");
                }
                if steps.cipher {
                    key.open_in_place(nonce(), Aad::empty(), &mut sealed).map_err(|_| anyhow!("cannot open"))?;
                }
            }
            if steps.crc {
                black_box(abreast_record::crc32c(black_box(batch)));
            }
            if steps.disk {
                file.write_all(batch)?;
            }
        }
        now = Instant::now();
        moved += if now > from { BATCH } else { 0 };
    }
    Ok(moved)
}

fn sync_each_second(file: &File, until: Instant) -> std::io::Result<()> {
    let mut next = Instant::now() + SECOND;
    while next.max(Instant::now()) < until {
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
        next = Instant::now() + SECOND;
        file.sync_data()?;
    }
    Ok(())
}

/// In MB/s of records. With `to_the_end`, the time includes syncing the last byte.
fn speed(rig: &Rig, steps: Steps, warmup: u32, seconds: u32, to_the_end: bool) -> anyhow::Result<f64> {
    let directory = rig.scratch()?;
    let create = |number: usize| {
        let path = directory.path().join(number.to_string());
        let direct = File::options().write(true).create_new(true).custom_flags(libc::O_DIRECT).open(&path);
        direct.or_else(|_| File::create(&path))
    };
    let files = (0..host::cores() * LANES_PER_CORE * COPIES).map(create);
    let files = files.collect::<Result<Vec<_>, _>>()?;
    for file in files.iter().filter(|_| steps.disk) {
        let _ = fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, RESERVED_BYTES);
    }
    let from = Instant::now() + SECOND * warmup;
    let until = from + SECOND * seconds;
    let moved = std::thread::scope(|scope| {
        let written = files.iter().filter(|_| steps.disk);
        let syncers: Vec<_> = written.map(|file| scope.spawn(move || sync_each_second(file, until))).collect();
        let lanes: Vec<_> =
            files.chunks(COPIES).map(|files| scope.spawn(move || lane(steps, files, from, until))).collect();
        syncers.into_iter().try_for_each(|syncer| syncer.join().expect("it does not panic"))?;
        lanes.into_iter().map(|lane| lane.join().expect("it does not panic")).sum::<anyhow::Result<usize>>()
    })?;
    let end = if to_the_end { files.iter().try_for_each(File::sync_data).map(|()| Instant::now())? } else { until };
    Ok(moved as f64 / 1e6 / (end - from).as_secs_f64())
}

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let (cluster, load) = (Native::running(rig, &Shape::default())?, Load::flat_out(rig.options.seconds));
    let record = |case: &str, value: f64| rig.record(["limit", "records", case], value, "MB/s");
    warm::warm_up(rig, &cluster)?;
    record("loopback alone", speed(rig, Steps { loopback: true, ..NONE }, 0, 1, false)?)?;
    record("AES-GCM alone", speed(rig, Steps { cipher: true, ..NONE }, 0, 1, false)?)?;
    record("CRC alone", speed(rig, Steps { crc: true, ..NONE }, 0, 1, false)?)?;
    record("disk alone, all synced", speed(rig, Steps { disk: true, ..NONE }, 0, rig.options.short_seconds(), true)?)?;
    for _ in 0..rig.options.runs() {
        // Timed as `produce` is, which does not wait for the last sync either.
        let limit = speed(rig, ALL, load.warmup, load.seconds, false)?;
        record("all together", limit)?;
        let ours = Trial::on(rig, &cluster, &Topic::usual(), |trial| trial.counted(Client::Native, &load))?.outcome;
        record("Abreast", ours.mb_per_second())?;
        rig.record(["limit", "share of the limit", "Abreast"], 100.0 * ours.mb_per_second() / limit, "%")?;
    }
    Ok(())
}
