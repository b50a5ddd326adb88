//! Getting a cluster to the speed that it keeps.

use std::time::{Duration, Instant};

use crate::cluster::{Cluster, Topic};
use crate::host;
use crate::load::{Batching, Client, Load};
use crate::rig::Rig;
use crate::trial::Trial;

/// A JVM is warm once its compilers take less than this share of its time, and its CPU for a byte has stopped falling.
const COMPILING: f64 = 0.05;
/// The CPU for a byte has stopped falling if it is at least this share of the least in an earlier cycle, twice running.
const LEVEL: f64 = 0.95;
/// Of one core.
const QUIET: f64 = 0.1;

fn total(pids: &[u32], probe: fn(u32) -> anyhow::Result<f64>) -> anyhow::Result<f64> {
    pids.iter().copied().map(probe).sum()
}

pub fn warm_up(rig: &Rig, cluster: &dyn Cluster) -> anyhow::Result<()> {
    let (seconds, topic) = (rig.options.seconds.min(5), Topic { faulty: true, ..Topic::usual() });
    if !cluster.system().is_kafka() {
        return Trial::on(rig, cluster, &topic, |trial| trial.load(Client::Native, &Load::flat_out(seconds)).map(drop));
    }
    let (start, pids, name) = (Instant::now(), cluster.pids(), cluster.system().name());
    let (mut least_cpu, mut level_cycles) = (f64::MAX, 0);
    for topic in [topic.clone(), topic.set("flush.messages", 1)].iter().cycle() {
        let before = (total(&pids, host::compiler_seconds)?, total(&pids, host::cpu_seconds)?);
        // It is calls that get code compiled, so most of this is small requests.
        Trial::on(rig, cluster, topic, |trial| {
            let batching = Batching { batch_bytes: 16 << 10, linger_ms: 0, memory_bytes: 1 << 20 };
            trial.load(Client::Java, &Load { producers: 2, warmup: 0, batching, ..Load::small(2 * seconds) })?;
            trial.load(Client::Java, &Load { warmup: 0, ..Load::end_to_end(10_000, seconds) })?;
            trial.counted(Client::Java, &Load::flat_out(seconds))
        })?;
        let wide = Topic { faulty: true, ..Topic::new(100, 3) };
        let cpu = Trial::on(rig, cluster, &wide, |trial| trial.counted(Client::Java, &Load::with_defaults(seconds)))?;
        let cpu = cpu.cpu_per_gib;
        let share = (total(&pids, host::compiler_seconds)? - before.0) / (total(&pids, host::cpu_seconds)? - before.1);
        level_cycles = if cpu >= LEVEL * least_cpu { level_cycles + 1 } else { 0 };
        let is_warm = share < COMPILING && level_cycles >= 2;
        let state = format!(
            "{} s, when compiling took {:.0}% of its CPU, and java_default took {cpu:.1} s/GiB{}",
            start.elapsed().as_secs(),
            100.0 * share,
            if is_warm { "" } else { "; not yet level" }
        );
        rig.say(&format!("warming {name}: {state}"));
        rig.describe(&format!("Warm-up of {name}"), &state.into())?;
        if is_warm || start.elapsed() >= rig.options.longest_warm_up() {
            break;
        }
        least_cpu = least_cpu.min(cpu);
    }
    Ok(())
}

/// Gives these processes up to ten seconds to finish compiling and collecting.
pub fn await_quiet(pids: &[u32]) -> anyhow::Result<()> {
    let period = Duration::from_millis(500);
    for _ in 0..20 {
        let before = total(pids, host::cpu_seconds)?;
        std::thread::sleep(period);
        if total(pids, host::cpu_seconds)? - before < QUIET * period.as_secs_f64() {
            break;
        }
    }
    Ok(())
}
