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
mod run;
mod subject;
mod tune;
mod verify;

use std::fmt::Display;
use std::process::ExitCode;

use clap::Parser;
use qfuse::{Error, ErrorKind, Result};

use args::{Cli, Command};

/// The exit status. Of several, the worst counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Success = 0,
    Mismatch = 1,
    Failure = 2,
}

fn main() -> ExitCode {
    ExitCode::from(execute(Cli::parse()).unwrap_or_else(|error| fail(&error)) as u8)
}

fn execute(cli: Cli) -> Result<Status> {
    let Cli { command, common } = cli.with_schedule()?;
    match command {
        Command::Demo => demo::demo(&common)?,
        Command::Devices => devices::devices(&common)?,
        Command::Run { model, outputs, setup } => run::run(&common, &model, &outputs, &setup)?,
        Command::Explain { model, dot, setup } => explain::explain(&common, &model, dot, &setup)?,
        Command::Verify(subjects) => return verify::verify(&common, &subjects),
        Command::Bench { subjects, no_unfused } => return bench::bench(&common, &subjects, no_unfused),
        Command::Tune { subjects, options } => return tune::tune(&common, &subjects, &options),
    }
    Ok(Status::Success)
}

fn fail(error: &Error) -> Status {
    console::complain(format_args!("error: {error}"));
    Status::Failure
}

fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}
