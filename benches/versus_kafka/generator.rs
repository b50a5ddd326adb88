//! A running load generator. Each answers a command with one line of JSON.

use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::process::{PATIENCE, Process, check_interrupt};

pub struct Generator {
    name: String,
    process: RefCell<Process>,
    lines: Receiver<String>,
    owes_answer: Cell<bool>,
}

impl Generator {
    pub fn start(command: &mut Command) -> anyhow::Result<Generator> {
        let mut process = Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (output, (sender, lines)) = (process.0.stdout.take().context("there is no pipe")?, mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let name = command.get_program().display().to_string();
        Ok(Generator { name, process: process.into(), lines, owes_answer: false.into() })
    }

    /// For one that stays, and takes its commands on standard input.
    pub fn tell(&self, words: &[String]) -> anyhow::Result<()> {
        self.owes_answer.set(true);
        Ok(writeln!(self.process.borrow_mut().0.stdin.as_mut().context("there is no pipe")?, "{}", words.join("\t"))?)
    }

    pub fn is_free(&self) -> bool {
        !self.owes_answer.get()
    }

    /// Calls `watch` ten times a second until the answer comes. `expected` is how long that should take.
    pub fn answer(&self, expected: Duration, mut watch: impl FnMut() -> anyhow::Result<()>) -> anyhow::Result<Value> {
        let deadline = Instant::now() + expected + 2 * PATIENCE;
        let line = loop {
            match self.lines.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => break line,
                Err(RecvTimeoutError::Timeout) => check_interrupt().and_then(|()| watch())?,
                Err(RecvTimeoutError::Disconnected) => bail!("{} ended with no result", self.name),
            }
            ensure!(Instant::now() < deadline, "{} gave no result in time", self.name);
        };
        let answer: Value = serde_json::from_str(&line).with_context(|| format!("{} said {line:?}", self.name))?;
        ensure!(answer["error"].is_null(), "{} failed: {}", self.name, answer["error"]);
        self.owes_answer.set(false);
        Ok(answer)
    }
}
