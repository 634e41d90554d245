//! `sateen ui`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{env, io};

use clap::Args;
use sateen_master::Error;
use sateen_spec::{Home, Token};
use sateen_ui::Dashboard;
use tokio::signal::unix::{SignalKind, signal};

use crate::Result;
use crate::output::{say, warn};
use crate::run::next_of;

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
    let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let address = SocketAddr::new(listen, port.unwrap_or(0));
    let dashboard = Dashboard::bind(address, token, dir, &env::current_exe()?).await?;
    if !listen.is_loopback() {
        warn("the token crosses the network unencrypted; an SSH tunnel to 127.0.0.1 is safer");
    }
    say(dashboard.url()?)?;
    tokio::select! {
        never = dashboard.serve() => match never {},
        () = next_of(&mut signals) => Ok(()),
    }
}

fn kept(file: &Path) -> io::Result<Token> {
    if !file.exists() {
        Token::generate()?.write(&std::path::absolute(file)?)?;
    }
    Token::read(file)
}
