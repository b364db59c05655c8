//! Real TCP, UDP and echo traffic between the lab's hosts.
//!
//! A [`Server`] answers with its host's name, the peer that it saw and its own port, then echoes what it got.

mod outside;
pub mod packet;
mod servers;
pub(crate) mod sink;
pub(crate) mod wire;

use std::{
    io::{self, ErrorKind::PermissionDenied},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::future::BoxFuture;
use mooring_api::Family;
pub use servers::{Daemon, FtpMode};
use socket2::{Domain, Protocol, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::timeout,
};

use crate::{Guest, Host};

/// How long an answer may take on a heavily loaded machine.
pub const ANSWER: Duration = Duration::from_secs(15);
/// How long nothing must come for a packet to count as dropped. The lab's links have no delay.
pub const SILENCE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

/// Who answered, and whom it took the client to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub host: String,
    pub peer: SocketAddr,
    /// The port that it answered on. The servers in QEMU's guests do not say.
    pub port: Option<u16>,
}

impl Seen {
    fn parse(line: &[u8]) -> Result<Self> {
        let mut words = str::from_utf8(line)?.split_whitespace();
        let (host, peer) = words.next().zip(words.next()).context("the answer is not a server's")?;
        Ok(Self { host: host.into(), peer: peer.parse()?, port: words.next().map(str::parse).transpose()? })
    }
}

/// One address of one host.
#[derive(Clone)]
pub struct End {
    pub host: Host,
    pub ip: IpAddr,
}

impl Guest {
    /// Its pod IP of one family.
    pub fn end(&self, family: Family) -> End {
        self.at(self.addresses.of(family))
    }
}

impl Host {
    pub fn at(&self, ip: IpAddr) -> End {
        End { host: self.clone(), ip }
    }

    /// The host as a client that leaves its source address to its routes.
    pub fn unbound(&self, family: Family) -> End {
        self.at(match family {
            Family::IPv4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::IPv6 => Ipv6Addr::UNSPECIFIED.into(),
        })
    }
}

impl End {
    /// Answers TCP and UDP on `ports` until the result is dropped.
    pub fn serve(&self, ports: &[u16]) -> Result<Server> {
        let mut tasks = JoinSet::new();
        for &port in ports {
            let (local, name) = (SocketAddr::new(self.ip, port), self.host.name());
            tasks.spawn(serve_tcp(self.host.tcp(local)?.listen(1024)?, name.into()));
            tasks.spawn(serve_udp(self.host.udp(local)?, name.into()));
        }
        Ok(Server { tasks })
    }

    /// Opens a flow to a [`Server`], and waits for its first answer.
    pub async fn call(&self, transport: Transport, to: impl Into<SocketAddr>) -> Result<Flow> {
        self.call_from(0, transport, to).await
    }

    pub async fn call_from(
        &self,
        port: u16,
        transport: Transport,
        to: impl Into<SocketAddr>,
    ) -> Result<Flow> {
        let (local, to) = (SocketAddr::new(self.ip, port), to.into());
        let what = format!("{transport} from {local} on {} to {to}", self.host.name());
        let opening = async { self.dial(local, transport, to).await?.await };
        let (link, seen) = in_time(opening).await.context(what.clone())?;
        Ok(Flow { link, seen, what })
    }

    /// Readies a socket. The call that this returns sends its first packet when first polled,
    /// so a short deadline on it cannot pass before anything was sent.
    async fn dial(
        &self,
        local: SocketAddr,
        transport: Transport,
        to: SocketAddr,
    ) -> Result<BoxFuture<'static, Result<(Link, Seen)>>> {
        Ok(match transport {
            Transport::Tcp => {
                let socket = self.host.tcp(local)?;
                Box::pin(async move { Link::tcp(socket.connect(to).await?).await })
            }
            Transport::Udp => {
                let socket = self.host.udp(local)?;
                socket.writable().await?;
                Box::pin(Link::udp(socket, to))
            }
        })
    }

    /// Fails if a call is answered, even with a refusal.
    pub async fn unanswered(&self, transport: Transport, to: impl Into<SocketAddr>) -> Result<()> {
        let to = to.into();
        let outcome = is_dropped(self.dial((self.ip, 0).into(), transport, to).await?).await;
        outcome.with_context(|| format!("{transport} from {} to {to} should be dropped", self.host.name()))
    }

    /// Waits until TCP calls no longer get through. One alone could just be slow, so three in a row must fail.
    pub(crate) async fn stops_reaching(&self, to: (IpAddr, u16)) -> Result<()> {
        crate::eventually(&format!("{to:?} no longer answers"), async || {
            for _ in 0..3 {
                if let Ok(Ok(flow)) = timeout(SILENCE, self.call(Transport::Tcp, to)).await {
                    bail!("{} does", flow.seen.host);
                }
            }
            Ok(())
        })
        .await
    }

    /// Fails if an echo request is answered.
    pub async fn unechoed(&self, to: IpAddr) -> Result<()> {
        let outcome = is_dropped(self.ping(to, 0)).await;
        outcome.with_context(|| format!("an echo from {} to {to} should be dropped", self.host.name()))
    }

    /// Sends one echo request and waits for the reply, which must come from `to`.
    /// An `id` of 0 takes any free one.
    pub async fn ping(&self, to: IpAddr, id: u16) -> Result<()> {
        let (protocol, request) = if to.is_ipv4() { (Protocol::ICMPV4, 8) } else { (Protocol::ICMPV6, 128) };
        let local = SocketAddr::new(self.ip, id);
        let socket = self.host.bound(local, Type::DGRAM, Some(protocol))?;
        let socket = UdpSocket::from_std(socket.into())?;
        socket.send_to(&[request, 0, 0, 0, 0, 0, 0, 1], (to, 0)).await?;
        let reply = in_time(async { Ok(socket.recv_from(&mut [0; 64]).await?.1.ip()) }).await;
        let from = reply.with_context(|| format!("echo from {} to {to}", self.host.name()))?;
        ensure!(from == to, "the echo to {to} came back from {from}");
        Ok(())
    }

    pub(crate) fn domain(&self) -> Domain {
        Domain::for_address((self.ip, 0).into())
    }
}

async fn is_dropped<T>(attempt: impl Future<Output = Result<T>>) -> Result<()> {
    // A host's own sockets are told when its rules drop what they send.
    let dropped_here = |error: &io::Error| error.kind() == PermissionDenied;
    match timeout(SILENCE, attempt).await {
        Err(_) => Ok(()),
        Ok(Ok(_)) => bail!("it was answered"),
        Ok(Err(error)) if error.downcast_ref().is_some_and(dropped_here) => Ok(()),
        Ok(Err(error)) => Err(error),
    }
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ANSWER, work).await.context("no answer")?
}

/// An open TCP connection, or a connected UDP socket that has had an answer.
pub struct Flow {
    /// What the server said when the flow opened.
    pub seen: Seen,
    link: Link,
    what: String,
}

impl Flow {
    pub fn local(&self) -> Result<SocketAddr> {
        Ok(match &self.link {
            Link::Tcp(stream) => stream.get_ref().local_addr()?,
            Link::Udp(socket) => socket.local_addr()?,
        })
    }

    /// Sends `size` random bytes, which must come back from the same server, seeing the same peer.
    pub async fn echo(&mut self, size: usize) -> Result<()> {
        // A prime length, so that no misplaced segment can match by chance.
        let mut pattern = [0u8; 4099];
        rand::fill(&mut pattern[..size.min(4099)]);
        let mut data = pattern.repeat(size.div_ceil(pattern.len()));
        data.truncate(size);
        let exchange = async {
            match &mut self.link {
                Link::Tcp(stream) => {
                    let (mut reader, mut writer) = stream.get_mut().split();
                    let mut echoed = vec![0; size];
                    tokio::try_join!(writer.write_all(&data), reader.read_exact(&mut echoed))?;
                    ensure!(echoed == data, "the bytes came back changed");
                }
                Link::Udp(socket) => {
                    let seen = exchange(socket, &data).await?;
                    ensure!(seen == self.seen, "the flow began as {:?} and is now {seen:?}", self.seen);
                }
            }
            Ok(())
        };
        let answer = in_time(exchange).await;
        answer.with_context(|| format!("{size} bytes on the open flow {}", self.what))
    }

    /// Fails if the flow still carries data.
    pub async fn is_dead(mut self) -> Result<()> {
        let lives = matches!(timeout(SILENCE, self.echo(16)).await, Ok(Ok(())));
        ensure!(!lives, "the flow {} still carries data", self.what);
        Ok(())
    }
}

enum Link {
    Tcp(BufReader<TcpStream>),
    Udp(UdpSocket),
}

impl Link {
    async fn tcp(stream: TcpStream) -> Result<(Self, Seen)> {
        stream.set_nodelay(true)?;
        let (mut stream, mut greeting) = (BufReader::new(stream), Vec::new());
        stream.read_until(b'\n', &mut greeting).await?;
        Ok((Self::Tcp(stream), Seen::parse(&greeting)?))
    }

    async fn udp(socket: UdpSocket, to: SocketAddr) -> Result<(Self, Seen)> {
        socket.connect(to).await?;
        let seen = exchange(&socket, b"hello").await?;
        Ok((Self::Udp(socket), seen))
    }
}

/// One datagram each way, never repeated, so that a lost one fails the test.
async fn exchange(socket: &UdpSocket, data: &[u8]) -> Result<Seen> {
    socket.send(data).await?;
    let mut answer = vec![0; data.len() + 256];
    let length = socket.recv(&mut answer).await?;
    Seen::parse(answer[..length].strip_suffix(data).context("the datagram came back changed")?)
}

/// Stops answering, and closes its connections, when dropped.
pub struct Server {
    tasks: JoinSet<()>,
}

impl Server {
    /// Returns once its ports are free, which a drop does not wait for.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
    }
}

async fn serve_tcp(listener: TcpListener, host: String) {
    let (mut connections, port) = (JoinSet::new(), listener.local_addr().map_or(0, |it| it.port()));
    while let Ok((mut stream, peer)) = listener.accept().await {
        let greeting = format!("{host} {peer} {port}\n");
        connections.spawn(async move {
            stream.set_nodelay(true)?;
            stream.write_all(greeting.as_bytes()).await?;
            let (reader, mut writer) = stream.split();
            tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 16, reader), &mut writer).await
        });
    }
}

async fn serve_udp(socket: UdpSocket, host: String) {
    let (mut datagram, port) = (vec![0; 1 << 16], socket.local_addr().map_or(0, |it| it.port()));
    while let Ok((length, peer)) = socket.recv_from(&mut datagram).await {
        // The client finds out if the answer cannot be sent.
        _ = socket
            .send_to(&[format!("{host} {peer} {port}\n").as_bytes(), &datagram[..length]].concat(), peer)
            .await;
    }
}
