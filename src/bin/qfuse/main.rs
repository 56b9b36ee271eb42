//! The `qfuse` command.

mod args;
mod bench;
mod console;
mod demo;
mod devices;
mod explain;
mod model;
mod npz;
mod output;
mod plot;
mod run;
mod tune;
mod verify;
mod workload;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use qfuse::Result;

use args::{Cli, Command};
use console::{Status, fail};

fn main() -> ExitCode {
    ExitCode::from(exit_status(env::args_os()))
}

/// Runs a command line, whose first word is the program's name. The Python package also calls this.
pub fn exit_status(words: impl IntoIterator<Item = OsString>) -> u8 {
    execute(Cli::parse_from(words)).unwrap_or_else(|error| fail(&error)) as u8
}

fn execute(cli: Cli) -> Result<Status> {
    let Cli { command, common } = cli.with_schedule()?;
    match command {
        Command::Demo => demo::demo(&common)?,
        Command::Devices => devices::devices(&common)?,
        Command::Run { model, outputs, setup } => run::run(&common, &model, &outputs, &setup)?,
        Command::Explain { model, dot, setup } => explain::explain(&common, &model, dot, &setup)?,
        Command::Verify(workloads) => return verify::verify(&common, &workloads),
        Command::Bench { workloads, no_unfused } => return bench::bench(&common, &workloads, no_unfused),
        Command::Tune { workloads, options } => return tune::tune(&common, &workloads, &options),
    }
    Ok(Status::Success)
}
