//! One message on the socket: a header, JSON, raw bytes, an ending, and perhaps a file descriptor.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Starts every header, so that stray bytes are found at once.
const MAGIC: u64 = u64::from_le_bytes(*b"hotbay\r\n");

/// Ends every message. A long one is sent in pieces, and stray bytes between those displace this.
const ENDING: [u8; 8] = *b"\xffhotbay\xfe";

/// The magic, and the lengths of the JSON and of the raw bytes.
type Header = [u64; 3];

/// What comes with a message besides its JSON.
#[derive(Default)]
pub(crate) struct Attachment {
    pub(crate) bytes: Vec<u8>,
    pub(crate) descriptor: Option<OwnedFd>,
}

/// Only one thread at a time may send on a socket.
pub(crate) fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    bytes: &[u8],
    descriptor: Option<BorrowedFd>,
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let header: Header = [MAGIC, json.len() as u64, bytes.len() as u64];
    let mut parts = [bytemuck::bytes_of(&header), &json, bytes, &ENDING].map(IoSlice::new);
    let mut parts = &mut parts[..];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    while !parts.is_empty() {
        let sent = retry_on_intr(|| sendmsg(socket, parts, &mut control, SendFlags::NOSIGNAL))?;
        IoSlice::advance_slices(&mut parts, sent);
        control.clear();
    }
    Ok(())
}

/// Reads one message, of which neither part may have more than `most` bytes. An error of the kind
/// `InvalidData` means that the other side wrote garbage.
pub(crate) fn receive<T: DeserializeOwned>(
    mut socket: &UnixStream,
    most: u64,
) -> io::Result<(T, Attachment)> {
    let mut header = Header::default();
    let unread = bytemuck::bytes_of_mut(&mut header);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(unread)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    socket.read_exact(&mut unread[received.bytes..])?;

    let garbage = |what: &str| io::Error::new(io::ErrorKind::InvalidData, what);
    let [MAGIC, json_len, bytes_len] = header else { return Err(garbage("no header")) };
    if json_len.max(bytes_len) > most {
        return Err(garbage("a message that is too long"));
    }
    let (mut json, mut bytes) =
        (vec![0; json_len as usize], vec![0; bytes_len as usize + ENDING.len()]);
    socket.read_exact(&mut json)?;
    socket.read_exact(&mut bytes)?;
    if bytes.split_off(bytes_len as usize) != ENDING {
        return Err(garbage("stray bytes within a message"));
    }
    let message = serde_json::from_slice(&json).map_err(|_| garbage("an unknown message"))?;
    Ok((message, Attachment { bytes, descriptor }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn stray_bytes_anywhere_within_a_message_are_found_before_it_is_believed() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        send(&ours, &"text", &[7; 40], None).unwrap();
        drop(ours);
        let mut whole = Vec::new();
        theirs.read_to_end(&mut whole).unwrap();
        for (at, len) in (0..=whole.len()).flat_map(|at| [1, 8, 100].map(|len| (at, len))) {
            let (mut ours, theirs) = UnixStream::pair().unwrap();
            ours.write_all(&[&whole[..at], &vec![b'!'; len], &whole[at..]].concat()).unwrap();
            drop(ours);
            let received = receive::<String>(&theirs, 1000).ok().map(|(_, with)| with.bytes);
            assert_eq!(received, (at == whole.len()).then(|| vec![7; 40]), "{len} at {at}");
        }
    }
}
