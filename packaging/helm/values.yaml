# The image that you have built from the Dockerfile, with its tag.
image: abreast

# The Secret whose key `secret` holds cluster.secret. The default is the release's name.
secretName: ""

# The number of nodes. A node's id is its pod's index.
replicas: 3
# How many of the first nodes vote, and found the cluster: 1, 3 or 5. It cannot be changed later.
voters: 3

# For clients on port 9092. With SASL_SSL or SASL_PLAINTEXT, ACLs are enforced. With PLAINTEXT or SSL, anyone who reaches a
# pod may do anything.
protocol: SASL_SSL

# A second listener, on port 9094, if `address` is set. $(POD_NAME) and $(KAFKA_NODE_ID) stand for each node's own. You
# provide the load balancers or routes that lead there.
external:
  address: ""
  protocol: SASL_SSL

# Any other settings of a node or of the cluster, such as `log.retention.ms: "86400000"`. Put numbers in quotes.
settings: {}

storage:
  size: 100Gi
  className: ""

resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}

# Starts the pods without their nodes, for `abreast cluster recover`.
maintenance: false

clusterDomain: cluster.local
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
nodeSelector: {}
tolerations: []
