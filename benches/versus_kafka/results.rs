//! Every figure measured, as it is kept in the JSON file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster::System;
use crate::load::Way;
use crate::options::Options;
use crate::rows::{LOOPBACK, ORDINARY_NETWORK, Row, TABLES, Table};

/// A group makes a table, with a column for each figure and a line for each case.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub group: String,
    pub figure: String,
    pub case: String,
}

#[derive(Serialize, Deserialize)]
pub struct Series {
    #[serde(flatten)]
    pub key: Key,
    pub unit: String,
    /// One for each run.
    pub values: Vec<f64>,
    #[serde(skip)]
    measured_now: bool,
}

impl Series {
    pub fn median(&self) -> f64 {
        let mut sorted = self.values.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    pub fn range(&self) -> (f64, f64) {
        self.values.iter().fold((f64::MAX, f64::MIN), |(least, most), &value| (least.min(value), most.max(value)))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub setup: BTreeMap<String, String>,
    /// Records a second in `e2e_p99`.
    pub rate: Option<u64>,
    /// The best way found for each row and system.
    pub clients: BTreeMap<String, Way>,
    pub series: Vec<Series>,
    pub repeats: Vec<String>,
    pub failures: Vec<String>,
}

impl Results {
    pub fn begin(options: &Options) -> anyhow::Result<Results> {
        let continues = (options.append || options.update) && options.json.exists();
        let mut results = if continues { Results::read(&options.json)? } else { Results::default() };
        if options.update {
            results.repeats.extend(results.failures.drain(..).map(|failure| format!("in an earlier run, {failure}")));
        }
        Ok(results)
    }

    pub fn read(path: &Path) -> anyhow::Result<Results> {
        let text = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        let mut results: Results =
            serde_json::from_slice(&text).with_context(|| format!("{path:?} holds no results"))?;
        results.series.retain(|series| !series.values.is_empty());
        Ok(results)
    }

    /// Beside the runs, `rows` has the medians on loopback and on the ordinary network.
    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        let summary = |(table, row): (&Table, &Row)| {
            let medians = self.compared(table, row).map(|series| series.map(Series::median));
            let [abreast, tcp, kafka, tls] = medians;
            let summary = json!({
                "name": row.name.to_string(), "unit": row.unit,
                "abreast": abreast, "abreast_tcp": tcp, "kafka": kafka, "kafka_tls": tls,
            });
            medians.iter().any(Option::is_some).then_some(summary)
        };
        let rows =
            [&ORDINARY_NETWORK, &LOOPBACK].into_iter().flat_map(|table| table.rows.iter().map(move |row| (table, row)));
        let mut all = serde_json::to_value(self)?;
        all["rows"] = rows.filter_map(summary).collect();
        std::fs::write(path, format!("{all:#}\n")).with_context(|| format!("cannot write {path:?}"))
    }

    /// Runs that came from the file give way to new ones, unless `append` is set.
    pub fn add(&mut self, key: Key, unit: &str, value: f64, append: bool) {
        match self.series.iter_mut().find(|series| series.key == key) {
            Some(series) => {
                if !std::mem::replace(&mut series.measured_now, true) && !append {
                    series.values.clear();
                }
                series.values.push(value);
            }
            None => self.series.push(Series { key, unit: unit.into(), values: vec![value], measured_now: true }),
        }
    }

    pub fn find(&self, wanted: [&str; 3]) -> Option<&Series> {
        self.series.iter().find(|Series { key, .. }| [&key.group, &key.figure, &key.case] == wanted)
    }

    /// Abreast's on QUIC and on TCP, and Kafka's in plaintext and with TLS.
    pub fn compared(&self, table: &Table, row: &Row) -> [Option<&Series>; 4] {
        let systems = [System::Abreast, System::AbreastTcp, System::Kafka, System::KafkaTls];
        systems.map(|system| self.find([table.group, &row.name.to_string(), system.name()]))
    }

    /// The tables come first.
    pub fn groups(&self) -> Vec<&str> {
        let mut groups = distinct(self.series.iter().map(|series| &*series.key.group));
        groups.sort_by_key(|&group| TABLES.iter().position(|table| table.group == group).unwrap_or(TABLES.len()));
        groups
    }

    /// The figures and the cases of a group, in the order that they were first measured.
    pub fn axes(&self, group: &str) -> (Vec<&str>, Vec<&str>) {
        let keys = || self.series.iter().map(|series| &series.key).filter(|key| key.group == group);
        (distinct(keys().map(|key| &*key.figure)), distinct(keys().map(|key| &*key.case)))
    }
}

fn distinct<'a>(all: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::BTreeSet::new();
    all.filter(|name| seen.insert(*name)).collect()
}
