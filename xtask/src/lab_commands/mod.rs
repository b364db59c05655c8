//! `cargo xtask lab …`: sends each command to the process that holds the lab.

mod protocol;
mod server;

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::unix::{net::UnixStream, process::CommandExt},
    path::Path,
    process::{self, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use lab::paths;
pub(crate) use protocol::datapath;
use protocol::{Command, Options, Reply};

use crate::build;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Which of this checkout's labs to use
    #[arg(long, global = true, env = "MOORING_LAB", default_value = "default")]
    lab: String,
    #[command(subcommand)]
    command: Command,
}

pub(crate) async fn run(Arguments { lab, command }: Arguments) -> Result<()> {
    let socket = paths::target().join(format!("lab-{lab}.sock"));
    match &command {
        Command::Up(options) => up(&lab, &socket, options),
        Command::Serve { options } => server::serve(&socket, serde_json::from_str(options)?).await,
        Command::Exec { command: words, .. } => {
            let entrance: Vec<String> = serde_json::from_str(&ask(&socket, &command)?)?;
            let (program, arguments) = entrance.split_first().context("the lab gave no way in")?;
            Err(process::Command::new(program).args(arguments).args(words).exec().into())
        }
        Command::Down if UnixStream::connect(&socket).is_err() => Ok(()),
        _ => Ok(io::stdout().write_all(ask(&socket, &command)?.as_bytes())?),
    }
}

fn up(lab: &str, socket: &Path, options: &Options) -> Result<()> {
    ensure!(UnixStream::connect(socket).is_err(), "the lab is up already: run `cargo xtask lab down` first");
    build::everything()?;
    let log = socket.with_extension("log");
    let mut server = process::Command::new(env::current_exe()?)
        .args(["lab", "--lab", lab, "serve", &serde_json::to_string(options)?])
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(File::create(&log)?)
        .spawn()?;
    let mut greeting = String::new();
    BufReader::new(server.stdout.take().context("no pipe from the lab")?).read_line(&mut greeting)?;
    ensure!(!greeting.is_empty(), "the lab did not start:\n{}", std::fs::read_to_string(log)?);
    print!("{greeting}");
    Ok(())
}

fn ask(socket: &Path, command: &Command) -> Result<String> {
    let mut stream = UnixStream::connect(socket).context("no lab is up: run `cargo xtask lab up`")?;
    writeln!(stream, "{}", serde_json::to_string(command)?)?;
    serde_json::from_reader::<_, Reply>(BufReader::new(stream))?.map_err(|message| anyhow!(message))
}
