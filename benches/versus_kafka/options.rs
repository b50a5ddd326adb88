//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, value_parser};

use crate::cluster::System;
use crate::rows::{JUMBO_FRAMES, LOOPBACK, Name, TABLES, Table};

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench versus_kafka --")]
pub struct Options {
    /// One run, against plaintext Kafka, and without jumbo frames
    #[arg(long)]
    quick: bool,
    /// Take the further measurements instead of the comparison
    #[arg(long, conflicts_with = "only")]
    also: bool,
    /// Only these tables, rows and further measurements
    #[arg(long, value_delimiter = ',', value_name = "NAME,..")]
    only: Vec<Name>,
    /// [default: all four]
    #[arg(long, value_delimiter = ',', value_name = "SYSTEM,..")]
    systems: Vec<System>,
    /// [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Only the cases of staying_fast whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "")]
    pub case: String,
    /// The length of each measured period. Warm-ups and backlogs grow with it
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=3600))]
    pub seconds: u32,
    /// Stop warming Kafka up after this long, though it is still compiling [default: 300, or 80 with --quick]
    #[arg(long, value_name = "SECONDS")]
    warm_up: Option<u64>,
    /// Records a second for e2e_p99 [default: half the peak of Kafka, or without it of the first system]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub rate: Option<u64>,
    /// Where the nodes keep their data, in a directory that is made and removed
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    pub dir: PathBuf,
    /// Directories on other disks, for the records of node 1, node 2 and so on [default: --dir for all]
    #[arg(long, value_delimiter = ',', value_name = "DIR,..")]
    pub disks: Vec<PathBuf>,
    /// Where each figure is saved as it is measured
    #[arg(long, value_name = "FILE", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/versus_kafka.json"))]
    pub json: PathBuf,
    /// Add these runs to those in the file
    #[arg(long, conflicts_with = "update")]
    pub append: bool,
    /// Keep the figures in the file, except those that are measured again
    #[arg(long)]
    pub update: bool,
    /// Measure nothing, and make the tables and plots from the file
    #[arg(long)]
    pub redraw: bool,
    /// Draw SVG plots into this directory
    #[arg(long, value_name = "DIR")]
    pub plots: Option<PathBuf>,
    /// The abreast binary, for the nodes and the native load
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_abreast"))]
    pub program: PathBuf,
    /// A setting for Abreast's nodes
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    pub set: Vec<(String, String)>,
    /// A setting for Kafka's nodes
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    pub kafka_set: Vec<(String, String)>,
    /// The heap of each of Kafka's nodes
    #[arg(long, value_name = "SIZE", default_value = "1g")]
    pub kafka_heap: String,
}

fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

impl Options {
    /// Whether a further measurement, or a row of the loopback table, is wanted.
    pub fn wants(&self, name: Name) -> bool {
        match TABLES.iter().flat_map(|table| table.rows).any(|row| row.name == name) {
            true => self.wants_row(&LOOPBACK, name),
            false => self.also || self.only.contains(&name),
        }
    }

    /// The name of a row alone does not choose that row with jumbo frames.
    pub fn wants_row(&self, table: &Table, name: Name) -> bool {
        let is_jumbo = table.name == JUMBO_FRAMES.name;
        match self.only.is_empty() {
            true => !(self.also || self.quick && is_jumbo),
            false => self.only.contains(&table.name) || (self.only.contains(&name) && !is_jumbo),
        }
    }

    pub fn wants_table(&self, table: &Table) -> bool {
        table.rows.iter().any(|row| self.wants_row(table, row.name))
    }

    pub fn wants_any(&self, names: &[Name]) -> bool {
        names.iter().any(|&name| self.wants(name))
    }

    /// Plaintext Kafka is first, since its peak sets the rate for all.
    pub fn systems(&self) -> Vec<System> {
        let wanted = |system: &System| match self.systems.is_empty() {
            true => !(self.quick && *system == System::KafkaTls),
            false => self.systems.contains(system),
        };
        [System::Kafka, System::Abreast, System::AbreastTcp, System::KafkaTls].into_iter().filter(wanted).collect()
    }

    pub fn runs(&self) -> u32 {
        self.runs.unwrap_or(if self.quick { 1 } else { 3 })
    }

    pub fn longest_warm_up(&self) -> Duration {
        Duration::from_secs(self.warm_up.unwrap_or(if self.quick { 80 } else { 300 }))
    }

    /// The measured period of each case in a sweep.
    pub fn short_seconds(&self) -> u32 {
        self.seconds.div_ceil(2)
    }
}
