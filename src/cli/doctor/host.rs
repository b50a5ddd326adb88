//! Checks the kernel features and limits that a node would get if it were started from this shell.

use abreast_net::quic::{self, SOCKET_BUFFER};
use abreast_storage::disk::{self, Engine};
use nix::sys::resource::{Resource, getrlimit};

use super::Finding;

const MIN_OPEN_FILES: u64 = 65_536;

pub(super) fn check() -> Vec<Finding> {
    vec![io_uring(), open_files(), socket_buffers()]
}

fn io_uring() -> Finding {
    if disk::run(Engine::IoUring, async |_, engine| engine).is_ok_and(|engine| engine == Engine::IoUring) {
        return Finding::ok("io_uring", "it is available");
    }
    Finding::ok("io_uring", "it is forbidden, so disk I/O goes through blocking threads, which is slower")
        .warning("run `sysctl -w kernel.io_uring_disabled=0`, or in a container, allow io_uring_setup, io_uring_enter and io_uring_register")
}

fn open_files() -> Finding {
    // A node raises its soft limit to the hard limit, so only the hard limit matters.
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(_, hard)| hard);
    Finding::ok("open_files", format_args!("the hard limit here is {limit}, of which logs and Kafka's clients each get half")).warning_if(
        limit < MIN_OPEN_FILES,
        format_args!("raise it to at least {MIN_OPEN_FILES} for the node: LimitNOFILE in a systemd unit, as the package does, or `ulimit -Hn`"),
    )
}

fn socket_buffers() -> Finding {
    let granted = || {
        let socket = socket2::Socket::from(quic::bind(([127, 0, 0, 1], 0).into())?);
        // Linux reports twice the buffer size that it granted.
        Ok::<_, std::io::Error>((socket.recv_buffer_size()? / 2, socket.send_buffer_size()? / 2))
    };
    match granted() {
        Ok((receiving, sending)) => {
            let text = format!(
                "UDP gets {} KiB to receive and {} KiB to send, of {} KiB asked for",
                receiving >> 10,
                sending >> 10,
                SOCKET_BUFFER >> 10
            );
            Finding::ok("socket_buffers", text).warning_if(
                receiving.min(sending) < SOCKET_BUFFER,
                format_args!("packets will be dropped under load; run `sysctl -w net.core.rmem_max={SOCKET_BUFFER} net.core.wmem_max={SOCKET_BUFFER}`"),
            )
        }
        Err(error) => Finding::ok("socket_buffers", format_args!("no UDP socket could be made on loopback: {error}"))
            .failure("run `ip link set lo up`"),
    }
}
