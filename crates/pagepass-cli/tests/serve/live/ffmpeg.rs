//! ffmpeg at both ends: what a viewer decodes is what the encoder wrote.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use pagepass_testkit::{eventually, need, run};

use super::{Ending, TOKEN, Viewer, serve};
use crate::support::Server;

const FRAMES: usize = 75;

fn ffmpeg(args: &str) -> Command {
    let mut command = Command::new("ffmpeg");
    command.args(["-v", "error", "-nostdin"]).args(args.split(' ')).env_remove("http_proxy");
    command
}

/// Three seconds of video, as MPEG-TS.
fn film(server: &Server) -> String {
    let path = server.beside("film.ts");
    let source = "-f lavfi -i testsrc2=s=320x180:r=25:d=3 -c:v libx264 -preset ultrafast -g 25";
    run(ffmpeg(source).arg(&path));
    path
}

/// Writes a hash of each frame that it decodes.
fn player(input: &str) -> Child {
    let mut command = ffmpeg("-probesize 20k -threads 1 -i");
    command.arg(input).args(["-fps_mode", "passthrough", "-f", "framemd5", "-"]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The hashes, and what the player complained of.
fn frames(player: Child) -> (Vec<String>, String) {
    let output = player.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let rows = text.lines().filter(|line| !line.starts_with('#'));
    let hashes = rows.map(|row| row.rsplit(' ').next().unwrap().to_owned()).collect();
    (hashes, String::from_utf8_lossy(&output.stderr).into())
}

/// Pushes what it is fed on stdin, so that a test decides how far the stream has got.
fn encoder(server: &Server, format: &str, path: &str) -> Child {
    let url = format!("http://source:{TOKEN}@{}{path}", server.address);
    let mut command = ffmpeg(&format!("-probesize 20k -i - -c copy -method PUT {format}"));
    command.arg(url).stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
}

fn is_arriving(server: &Server, path: &str) -> bool {
    let reply = server.connect().ask("HEAD", path, &["Range: bytes=0-"], b"");
    reply.field("content-range").is_some_and(|range| range.ends_with("/*"))
}

/// Starts a player, and waits until the server has sent it something.
fn join(server: &Server, path: &str) -> Child {
    let before = server.sent_by("sendfile");
    let player = player(&server.url(path));
    eventually("the player has joined", || server.sent_by("sendfile") > before);
    player
}

const TS: &str = "-auth_type basic -f mpegts";

#[test]
fn viewers_of_mpeg_ts_decode_every_frame_though_one_is_killed() {
    need!("ffmpeg");
    let server = serve(&["--live-window", "*.ts 8M"]);
    let film = film(&server);
    let (original, bytes) = (player(&film), fs::read(&film).unwrap());
    let mut encoder = encoder(&server, TS, "/tv.ts");
    let (mut input, (first, second)) =
        (encoder.stdin.take().unwrap(), bytes.split_at(bytes.len() / 2));
    input.write_all(first).unwrap();
    eventually("the stream begins", || is_arriving(&server, "/tv.ts"));
    let mut probe = Viewer::new(&server, "/tv.ts?follow", &[]);
    let answered = || server.metric("responses_total{status=\"2xx\"}");
    let before = answered();
    let [viewer, mut victim] = [(); 2].map(|()| player(&server.url("/tv.ts?follow")));
    eventually("both have joined", || answered() >= before + 2);
    victim.kill().and_then(|()| victim.wait()).unwrap();
    input.write_all(second).unwrap();
    drop(input);
    assert!(encoder.wait().unwrap().success());
    let (original, (seen, complaints)) = (frames(original).0, frames(viewer));
    assert_eq!((seen.len(), &*complaints), (FRAMES, ""));
    assert_eq!(seen, original);
    assert_eq!(probe.rest().1, Ending::Whole);
}

#[test]
fn a_killed_encoder_or_server_gives_the_viewer_true_frames_and_an_error() {
    need!("ffmpeg");
    for kills_server in [false, true] {
        let server = serve(&[]);
        let film = film(&server);
        let (original, bytes) = (player(&film), fs::read(&film).unwrap());
        let mut encoder = encoder(&server, TS, "/tv.ts");
        encoder.stdin.as_mut().unwrap().write_all(&bytes[..bytes.len() / 2]).unwrap();
        eventually("a third has arrived", || {
            let range = format!("Range: bytes={}-", bytes.len() / 3);
            server.connect().ask("HEAD", "/tv.ts", &[&range], b"").status == 206
        });
        let viewer = join(&server, "/tv.ts");
        if kills_server {
            server.daemon.signal(pagepass_testkit::Signal::KILL);
        }
        encoder.kill().and_then(|()| encoder.wait()).unwrap();
        let (original, (seen, complaints)) = (frames(original).0, frames(viewer));
        assert!(complaints.contains("Connection reset by peer"), "{complaints}");
        // The last frame may have been cut in two.
        let whole = seen.len() - 1;
        assert!(whole > 0 && seen[..whole] == original[..whole], "{seen:?}");
        assert!(!server.path("tv.ts").exists());
    }
}

#[test]
fn a_segment_of_low_latency_dash_is_played_before_it_is_whole() {
    need!("ffmpeg");
    let server = serve(&[]);
    let film = film(&server);
    let (original, bytes) = (player(&film), fs::read(&film).unwrap());
    let format = "-tag:v avc1 -f dash -ldash 1 -streaming 1 -use_timeline 0 -seg_duration 2 \
        -http_persistent 1 -http_opts auth_type=basic";
    let mut encoder = encoder(&server, format, "/dash/live.mpd");
    let (mut input, (first, second)) =
        (encoder.stdin.take().unwrap(), bytes.split_at(bytes.len() / 2));
    input.write_all(first).unwrap();
    let names = ["init-stream0.m4s", "chunk-stream0-00001.m4s"].map(|it| format!("/dash/{it}"));
    eventually("the segment begins", || {
        server.path(&names[0][1..]).exists() && is_arriving(&server, &names[1])
    });
    let mut segment = Viewer::new(&server, &names[1], &[]);
    segment.chunk().unwrap();
    assert!(!server.path(&names[1][1..]).exists());
    input.write_all(second).unwrap();
    drop(input);
    assert!(encoder.wait().unwrap().success());
    let (live, ending) = segment.rest();
    assert_eq!(ending, Ending::Whole);
    let joined = server.write_beside("seen.mp4", [server.get(&names[0], &[]).body, live].concat());
    eventually("the manifest is final", || {
        server.get("/dash/live.mpd", &[]).text().contains("type=\"static\"")
            && server.path("dash/chunk-stream0-00002.m4s").exists()
    });
    let (early, whole) = (player(&joined), player(&server.url("/dash/live.mpd")));
    let original = frames(original).0;
    assert_eq!(frames(early).0, original[..50]);
    assert_eq!(frames(whole).0, original);
}
