//! Abreast and Apache Kafka side by side, and further measurements of Abreast. README.md has the method.

mod also;
mod cluster;
mod compare;
mod generator;
mod host;
mod load;
mod network;
mod options;
mod plots;
mod process;
mod results;
mod rig;
mod rows;
mod tables;
mod their_clients;
mod tools;
mod trial;
mod warm;

use anyhow::ensure;
use clap::Parser;

use crate::options::Options;
use crate::results::Results;
use crate::rig::Rig;
use crate::tools::Tools;

fn main() -> anyhow::Result<()> {
    let options = Options::parse_from(std::env::args_os().filter(|word| word != "--bench"));
    if options.redraw {
        return publish(&options, &Results::read(&options.json)?);
    }
    if options.wants(rows::Name::Mirror) {
        Tools::new(&options.program)?.install_mirror_maker()?;
    }
    if compare::needs_kafka_tools(&options) || options.wants(rows::Name::Mirror) {
        // Installing needs the network, which the namespace does not have.
        Tools::new(&options.program)?.build()?;
    }
    network::enter_namespace()?;
    process::catch_interrupts()?;
    let rig = Rig::new(&options, Results::begin(&options)?)?;
    let outcome = compare::run(&rig).and_then(|()| also::run(&rig));
    let results = rig.results.borrow();
    publish(&options, &results)?;
    println!("The figures are in {}", options.json.display());
    outcome?;
    ensure!(results.failures.is_empty(), "{} of the measurements failed", results.failures.len());
    Ok(())
}

fn publish(options: &Options, results: &Results) -> anyhow::Result<()> {
    println!("\n{}", tables::markdown(results));
    options.plots.iter().try_for_each(|directory| plots::draw(results, directory))
}
