//! `abreast init`

use std::path::PathBuf;
use std::time::SystemTime;

use abreast_client::NodeId;
use abreast_net::issue::DAY;
use clap::{ArgGroup, Args};

use super::options::key_value;
use super::output;
use crate::setup::{Folder, Host, Hosts, add_nodes, new_cluster, shell_word};

#[derive(Args)]
pub(super) struct Issuing {
    /// The cluster's folder. It holds the key that makes certificates, so keep it safe
    #[arg(long, global = true, default_value = "abreast-cluster")]
    dir: PathBuf,
    /// How long new certificates are valid
    #[arg(long, global = true, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u32).range(1..=3650))]
    days: u32,
}

impl Issuing {
    pub fn folder(&self) -> Folder {
        Folder(self.dir.clone())
    }

    pub fn expiry(&self) -> SystemTime {
        SystemTime::now() + DAY * self.days
    }
}

#[derive(Args)]
#[command(
    group(ArgGroup::new("nodes").required(true).multiple(true)),
    after_help = "Examples:\n  abreast init host1 host2 host3\n  abreast init --add host4"
)]
pub(super) struct Init {
    /// Where each node will run, by the name or address that clients and other nodes use. The port is 9092 by default
    #[arg(value_name = "HOST[:PORT]", value_delimiter = ',', group = "nodes")]
    hosts: Vec<Host>,
    /// Add these nodes to the cluster that is in the folder
    #[arg(long)]
    add: bool,
    /// Hosts that only vote: 1, 3 or 5 in a new cluster. Without them, the first three nodes vote
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', group = "nodes")]
    controllers: Vec<Host>,
    /// The rack of each host, in the same order
    #[arg(long, value_name = "RACK,...", value_delimiter = ',')]
    racks: Vec<String>,
    /// The id of the first added node [default: one above the highest in the folder]
    #[arg(long, value_name = "N", requires = "add")]
    node_id: Option<u32>,
    /// A setting for each of these nodes' files
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = key_value)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    issuing: Issuing,
}

impl Init {
    pub fn run(self) -> anyhow::Result<()> {
        let Init { hosts, add, controllers, racks, node_id, settings, issuing } = self;
        let (folder, first_id) = (issuing.folder(), node_id.map(NodeId));
        let hosts = Hosts { brokers: hosts, controllers, racks, first_id, settings, expires: issuing.expiry() };
        let nodes = if add { add_nodes(&folder, &hosts)? } else { new_cluster(&folder, &hosts)? };
        let rows = nodes.iter().map(|config| {
            let (node, roles) = (&config.node, config.own["process.roles"].clone());
            let directory = shell_word(folder.node_directory(node.node_id));
            [node.node_id.to_string(), node.public_address().to_string(), roles, node.dashboard_url(), directory]
        });
        output::table(["Node", "Address", "Roles", "Dashboard", "Folder"], rows)?;
        let seeds = "\nA folder's `data` founds the cluster, and must be used only once: delete it here when it is on its host.";
        output::note(format_args!(
            "\nCopy each folder to its host. There, with the Debian package or without:\n  \
             abreast-install-node FOLDER && systemctl enable --now abreast\n  \
             abreast serve --config FOLDER/node.toml{}\n\nThen, here:\n  . {}\n  abreast cluster {}",
            if add { "" } else { seeds },
            shell_word(folder.admin_file().with_extension("env")),
            if add { "rebalance" } else { "status --wait" },
        ));
        Ok(())
    }
}
