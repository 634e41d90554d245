//! `sateen ui`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::Args;
use sateen_credentials::Token;
use sateen_job_folder::Home;
use sateen_model::Error;
use sateen_ui::Dashboard;
use sateen_wire::StopSignals;

use crate::Result;
use crate::output::{say, warn};

#[derive(Args)]
pub(crate) struct UiArguments {
    job: String,
    /// [default: any that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// The address to listen on; the connections are not encrypted
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    listen: IpAddr,
    /// Keep the token in this file, which is made if need be [default: a new token each time]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub(crate) async fn ui(UiArguments { job, port, listen, token_file }: UiArguments) -> Result {
    let dir = Home::from_env()?.job(&job).map_err(Error::bad_input)?;
    let token =
        token_file.as_deref().map_or_else(Token::generate, kept).map_err(Error::bad_input)?;
    let mut signals = StopSignals::catch()?;
    let address = SocketAddr::new(listen, port.unwrap_or(0));
    let dashboard = Dashboard::bind(address, token, dir).await?;
    if !listen.is_loopback() {
        warn("the token crosses the network unencrypted; an SSH tunnel to 127.0.0.1 is safer");
    }
    say(dashboard.url()?)?;
    tokio::select! {
        never = dashboard.serve() => match never {},
        () = signals.next() => Ok(()),
    }
}

fn kept(file: &Path) -> io::Result<Token> {
    if !file.exists() {
        Token::generate()?.write(&std::path::absolute(file)?)?;
    }
    Token::read(file)
}
