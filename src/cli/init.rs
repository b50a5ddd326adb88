//! `abreast init`: writes the folder of a new cluster, or adds nodes to an existing folder.

use std::path::PathBuf;
use std::time::SystemTime;

use abreast_client::NodeId;
use abreast_net::issue::DAY;
use clap::{ArgGroup, Args};

use super::options::parse_key_value;
use super::output;
use crate::setup::{ClusterFolder, Host, HostPlan, add_nodes, create_cluster, shell_quote};

/// The options of the commands that issue certificates.
#[derive(Args)]
pub(super) struct CertificateOptions {
    /// The cluster's folder. It holds the key that signs certificates, so keep it safe
    #[arg(long, global = true, default_value = "abreast-cluster")]
    dir: PathBuf,
    /// How long new certificates are valid
    #[arg(long, global = true, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u32).range(1..=3650))]
    days: u32,
}

impl CertificateOptions {
    pub fn folder(&self) -> ClusterFolder {
        ClusterFolder(self.dir.clone())
    }

    pub fn expiry(&self) -> SystemTime {
        SystemTime::now() + DAY * self.days
    }
}

/// The options of `abreast init`.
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
    /// Hosts of dedicated controllers, which hold no partitions: 1, 3 or 5 in a new cluster. Without them, the first
    /// three nodes vote
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', group = "nodes")]
    controllers: Vec<Host>,
    /// The rack of each host, in the same order
    #[arg(long, value_name = "RACK,...", value_delimiter = ',')]
    racks: Vec<String>,
    /// Further names and addresses for each node's certificate, such as a load balancer's
    #[arg(long, value_name = "NAME,...")]
    names: Vec<String>,
    /// The id of the first added node [default: one above the highest in the folder]
    #[arg(long, value_name = "N", requires = "add")]
    node_id: Option<u32>,
    /// A setting for each of these nodes' files
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    certificates: CertificateOptions,
}

impl Init {
    pub fn run(self) -> anyhow::Result<()> {
        let Init { hosts, add, controllers, racks, names, node_id, mut settings, certificates } = self;
        settings.extend((!names.is_empty()).then(|| ("ssl.certificate.names".into(), names.join(","))));
        let folder = certificates.folder();
        let first_id = node_id.map(NodeId);
        let hosts = HostPlan { brokers: hosts, controllers, racks, first_id, settings, expires: certificates.expiry() };
        let nodes = if add { add_nodes(&folder, &hosts)? } else { create_cluster(&folder, &hosts)? };
        let rows = nodes.iter().map(|config| {
            let node = &config.node;
            let roles = config.own["process.roles"].clone();
            let directory = shell_quote(folder.node_directory(node.node_id));
            [node.node_id.to_string(), node.public_address().to_string(), roles, node.dashboard_url(), directory]
        });
        output::table(["Node", "Address", "Roles", "Dashboard", "Folder"], rows)?;
        let bootstrap_warning = "\nA folder's `data` directory bootstraps the cluster, and must be used only once.\n\
            Delete it here after you have copied it to its host.";
        output::note(format_args!(
            "\nCopy each folder to its host. There, with the Debian package or without:\n  \
             abreast-install-node FOLDER && systemctl enable --now abreast\n  \
             abreast serve --config FOLDER/node.toml{}\n\nThen, here:\n  . {}\n  abreast cluster {}",
            if add { "" } else { bootstrap_warning },
            shell_quote(folder.admin_file().with_extension("env")),
            if add { "rebalance" } else { "status --wait" },
        ));
        Ok(())
    }
}
