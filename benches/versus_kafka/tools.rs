//! Installing Kafka and librdkafka, and building and starting the load generators. Each is done when first needed.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use crate::generator::Generator;
use crate::load::Client;
use crate::process::Process;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub struct Tools {
    program: PathBuf,
    directory: PathBuf,
    built: OnceCell<()>,
    /// One JVM runs every Java load, so that its compiled code stays warm.
    resident: RefCell<Option<Rc<Generator>>>,
}

fn java_command() -> Command {
    let home = std::env::var_os("JAVA_HOME").filter(|home| !home.is_empty());
    Command::new(home.map_or("java".into(), |home| Path::new(&home).join("bin/java")))
}

impl Tools {
    pub fn new(program: &Path) -> anyhow::Result<Tools> {
        let directory = std::env::var_os("KAFKA_TOOLS_DIR").unwrap_or(format!("{REPOSITORY}/target/kafka").into());
        let directory = std::path::absolute(directory)?;
        Ok(Tools { program: program.into(), directory, built: OnceCell::new(), resident: RefCell::default() })
    }

    pub fn build(&self) -> anyhow::Result<()> {
        if self.built.get().is_none() {
            let mut build = Command::new(format!("{REPOSITORY}/benches/versus_kafka/generators/build"));
            Process::succeed(build.env("KAFKA_TOOLS_DIR", &self.directory))?;
            let _ = self.built.set(());
        }
        Ok(())
    }

    /// A JVM with Kafka and the Java generator on its class path.
    pub fn java(&self, log_level: &str) -> anyhow::Result<Command> {
        self.build()?;
        let mut java = java_command();
        java.arg("-cp").arg(format!("{0}/jars/*:{0}/generators", self.directory.display()));
        java.arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}")).arg("-XX:-UsePerfData");
        Ok(java)
    }

    pub fn install_mirror_maker(&self) -> anyhow::Result<()> {
        let mut install = Command::new(format!("{REPOSITORY}/tests/kafka/install"));
        Process::succeed(install.arg("mirror-maker").env("KAFKA_TOOLS_DIR", &self.directory))
    }

    pub fn mirror_maker(&self) -> Command {
        let mut java = java_command();
        java.arg("-cp").arg(self.directory.join("mirror-maker/*"));
        java.args([
            "-Xms2g",
            "-Xmx2g",
            "-XX:+UseParallelGC",
            "-XX:-UsePerfData",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        ]);
        java.arg("org.apache.kafka.connect.mirror.MirrorMaker");
        java
    }

    pub fn begin(&self, client: Client, words: &[String]) -> anyhow::Result<Rc<Generator>> {
        let mut command = match client {
            Client::Native => {
                let mut command = Command::new(&self.program);
                command.args(["bench", "--json"]);
                command
            }
            Client::Librdkafka => self.build().map(|()| Command::new(self.directory.join("generators/load")))?,
            Client::Java => return self.resident().and_then(|java| java.tell(words).map(|()| java)),
        };
        Generator::start(command.args(words)).map(Rc::new)
    }

    pub fn ask(&self, client: Client, words: &[String]) -> anyhow::Result<Value> {
        self.begin(client, words)?.answer(Duration::ZERO, || Ok(()))
    }

    fn resident(&self) -> anyhow::Result<Rc<Generator>> {
        let kept = self.resident.take().filter(|java| java.is_free());
        let java = match kept {
            Some(java) => java,
            None => {
                Rc::new(Generator::start(self.java("error")?.args(["-Xms1g", "-Xmx2g", "-XX:+UseParallelGC", "Main"]))?)
            }
        };
        Ok(self.resident.borrow_mut().insert(java).clone())
    }
}
