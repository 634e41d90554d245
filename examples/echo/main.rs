//! Both programs of the echo job: `serve` answers lines on a socket, and `call` sends some.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, RwLock};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use sateen_client::{Event, Job, Level};

const SERVICE: &str = "echo";

fn main() -> Result<()> {
    let job = Job::connect()?;
    match env::args().nth(1).as_deref() {
        Some("serve") => serve(&job),
        Some("call") => call(&job),
        _ => bail!("usage: echo serve|call"),
    }
}

fn serve(job: &Job) -> Result<()> {
    let listener = match TcpListener::bind("127.0.0.1:0") {
        Ok(listener) => listener,
        Err(error) => return Ok(job.give_up(&format!("cannot listen: {error}"))?),
    };
    let _announcement = job.announce(SERVICE, &listener.local_addr()?.to_string())?;
    let prefix = Arc::new(RwLock::new(String::from("echo")));
    let (shared, instance) = (prefix.clone(), job.instance());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut line = String::new();
            if let (Ok(_), Ok(prefix)) =
                (BufReader::new(&stream).read_line(&mut line), shared.read())
            {
                // A caller that has left needs no answer.
                let _ = write!(stream, "{prefix} from {instance}: {line}");
            }
        }
    });

    let mut events = job.events()?;
    job.ready()?;
    loop {
        let event = events.wait()?;
        if events.log_levels().default >= Level::Debug {
            eprintln!("{event:?}");
        }
        match event {
            Event::Message(message) => match (message.values().get("to"), prefix.write()) {
                (Some(new), Ok(mut prefix)) if message.name() == "prefix" => {
                    prefix.clone_from(new);
                    message.acknowledge()?;
                }
                _ => message.reject("expected `prefix to=WORD`")?,
            },
            Event::Instances(instances) => println!("there are {instances} of us"),
            Event::Stop => return Ok(()),
            _ => {}
        }
    }
}

/// Calls every instance of the service, `CALLS` times, five times a second.
fn call(job: &Job) -> Result<()> {
    let calls: u64 = env::var("CALLS")?.parse().context("CALLS must be a whole number")?;
    let mut events = job.events()?;
    for call in 1..=calls {
        for endpoint in job.discover(SERVICE)?.current() {
            let ask = || {
                let mut stream = TcpStream::connect(&endpoint.address)?;
                writeln!(stream, "call {call} of client {}", job.instance())?;
                std::io::read_to_string(stream)
            };
            match ask() {
                Ok(answer) => print!("{answer}"),
                Err(error) => eprintln!("{}: {error}", endpoint.address),
            }
        }
        match events.wait_for(Duration::from_millis(200))? {
            Some(Event::Stop) => break,
            Some(Event::Message(message)) => message.acknowledge()?,
            _ => {}
        }
    }
    Ok(())
}
