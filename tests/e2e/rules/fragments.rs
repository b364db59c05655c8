//! Permitted datagrams arrive whole, however they were cut, and no piece of another does.

use lab::traffic::ANSWER;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::time::timeout;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        any_order_reaches_an_open_port,
        no_piece_reaches_a_closed_port,
        the_workloads_own_leave_from_its_primary
    ]
}

fn text(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// A datagram of 4,000 bytes in order, reversed and shuffled, and a small one in tiny pieces.
fn cuts(from: SocketAddr, to: SocketAddr) -> [(Vec<u8>, Vec<Packet>); 4] {
    let cut = |length, size, arrange: fn(&mut [Packet])| {
        let mut pieces = Packet::udp(from, to, &text(length)).fragments(size);
        arrange(&mut pieces);
        (text(length), pieces)
    };
    [
        cut(4000, 1200, <[_]>::reverse),
        cut(4000, 1200, |_| ()),
        cut(4000, 400, |pieces| pieces.shuffle(&mut StdRng::seed_from_u64(1))),
        cut(100, 8, <[_]>::reverse),
    ]
}

/// Each cut reaches the server at `to`, which sees `shown`, and its long answer comes back whole.
async fn are_echoed(client: &End, to: IpAddr, shown: IpAddr) -> Result<()> {
    let (socket, wire) = (client.host.udp((client.ip, 0).into())?, client.wire()?);
    socket.connect((to, OPEN)).await?;
    let local = socket.local_addr()?;
    for (index, (data, pieces)) in cuts(local, (to, OPEN).into()).into_iter().enumerate() {
        pieces.iter().try_for_each(|piece| wire.send(piece))?;
        let mut answer = vec![0; 5000];
        let length = timeout(ANSWER, socket.recv(&mut answer)).await;
        let length = length.with_context(|| format!("cut {index} to {to} got no answer"))??;
        let expected =
            [format!(" {} {OPEN}\n", SocketAddr::new(shown, local.port())).as_bytes(), &data].concat();
        ensure!(answer[..length].ends_with(&expected), "cut {index} to {to} came back changed");
    }
    Ok(())
}

async fn any_order_reaches_an_open_port(stage: &Stage<'_>) -> Result<()> {
    let ((_vm, addresses), outsider) = (stage.vm([whole().primary(), listed()]).await?, stage.outsider()?);
    for address in addresses {
        are_echoed(&outsider, address, outsider.ip).await?;
    }
    Ok(())
}

async fn no_piece_reaches_a_closed_port(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    are_echoed(&outsider, address, outsider.ip).await?;
    let (client, shut) = (SocketAddr::new(outsider.ip, 5000), SocketAddr::new(address, UNLISTED));
    let (outside, inside) = (outsider.wire()?, vm.wire()?);
    let mut pieces: Vec<_> = cuts(client, shut).into_iter().flat_map(|(_, pieces)| pieces).collect();
    // Later pieces whose first never comes.
    pieces.extend(Packet::udp(client, (address, OPEN), &text(4000)).fragments(1200).split_off(1));
    // A first piece for the open port, and a longer one that would overwrite it.
    let mut overlapping = Packet::udp(client, shut, &text(100)).fragments(16);
    let decoy = Packet::udp(client, (address, OPEN), &text(100)).payload[..8].to_vec();
    overlapping.insert(0, Packet { payload: decoy, ..overlapping[0].clone() });
    pieces.extend(overlapping);

    pieces.iter().try_for_each(|piece| outside.send(piece))?;
    inside.receives_none(|packet| packet.source == outsider.ip).await
}

async fn the_workloads_own_leave_from_its_primary(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [primary, _]), outsider) = (stage.vm([closed().primary(), whole()]).await?, stage.outsider()?);
    // The answers must fit the pod network without a first one being lost to "too big".
    let way = format!("via {} mtu lock 1280", lab::network::addresses::OUTSIDE.host(1).of(stage.family));
    stage.ip(&outsider.host, &format!("route add {primary} {way}"))?;
    are_echoed(&vm, outsider.ip, primary).await
}
