//! The process that holds a lab between `lab up` and `lab down`.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use lab::Lab;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use super::protocol::{Command, Options, Reply};

pub(super) async fn serve(socket: &Path, options: Options) -> Result<()> {
    let mut builder = Lab::builder().cni(options.cni).with_kube_proxy();
    if let Some(datapath) = options.datapath {
        builder = builder.datapath(datapath);
    }
    if options.second_uplink {
        builder = builder.with_second_uplink();
    }
    let lab = options.set.into_iter().fold(builder, |builder, value| builder.set(value)).start().await?;
    // A lab that was killed leaves its socket behind.
    _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    println!("The lab is up. Try `cargo xtask lab vm demo/web --node node-1`.");

    loop {
        let (mut stream, _) = listener.accept().await?;
        let mut line = String::new();
        _ = BufReader::new(&mut stream).read_line(&mut line).await;
        match serde_json::from_str(&line) {
            Ok(Command::Down) => {
                drop(lab);
                reply(stream, fs::remove_file(socket).map(|()| String::new()).map_err(Into::into)).await;
                return Ok(());
            }
            Ok(command) => reply(stream, execute(&lab, command).await).await,
            Err(error) => reply(stream, Err(error.into())).await,
        }
    }
}

/// A client that has gone away is no reason to end the lab.
async fn reply(mut stream: UnixStream, outcome: Result<String>) {
    let reply: Reply = outcome.map_err(|error| format!("{error:#}"));
    _ = stream.write_all(serde_json::json!(reply).to_string().as_bytes()).await;
}

async fn execute(lab: &Lab, command: Command) -> Result<String> {
    let started =
        |guest: lab::Guest| format!("{} runs on {} as {}\n", guest.name(), guest.node, guest.addresses);
    let silent = |()| String::new();
    match command {
        Command::Vm { id, node } => lab.vm(&id, &node).await.map(started),
        Command::Pod { id, node, labels } => {
            let pairs =
                labels.iter().map(|label| label.split_once('=').context("write a label as KEY=VALUE"));
            lab.pod(&id, &node, &pairs.collect::<Result<Vec<_>>>()?).await.map(started)
        }
        Command::Migrate { id, to } => lab.migrate(&id, &to).await.map(started),
        Command::Rm { id } => lab.remove(&id).await.map(silent),
        Command::Exec { host, directory, .. } => {
            Ok(serde_json::to_string(&lab.host(&host)?.entrance(&directory.to_string_lossy()))?)
        }
        Command::Stop { part } => lab.stop(&part).map(silent),
        Command::Start { part } => lab.start_afresh(&part).await.map(silent),
        Command::Logs { part } => lab.logs(&part),
        Command::Up(_) | Command::Serve { .. } | Command::Down => bail!("the lab is up already"),
    }
}
