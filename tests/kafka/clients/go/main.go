// Command clients puts franz-go, kafka-go and sarama behind the command line that README.md describes.
// Its first argument names the library.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"strings"
)

type job struct {
	brokers []string
	topic   string
	options map[string]string
}

type header struct {
	Name  string  `json:"name"`
	Value *string `json:"value"`
}

type record struct {
	Partition int32    `json:"partition"`
	Offset    int64    `json:"offset"`
	Timestamp int64    `json:"timestamp"`
	Key       *string  `json:"key"`
	Value     *string  `json:"value"`
	Headers   []header `json:"headers"`
}

var modes = map[string]func(job){
	"franz-go produce":   franzProduce,
	"franz-go consume":   franzConsume,
	"kafka-go produce":   kafkaGoProduce,
	"kafka-go consume":   kafkaGoConsume,
	"franz-go transform": franzTransform,
	"sarama transform":   saramaTransform,
	"sarama produce":     saramaProduce,
	"sarama consume":     saramaConsume,
}

func main() {
	if len(os.Args) < 5 || modes[os.Args[1]+" "+os.Args[2]] == nil {
		log.Fatal("usage: clients franz-go|kafka-go|sarama produce|consume|transform BOOTSTRAP TOPIC [OPTION=VALUE]...")
	}
	options := map[string]string{}
	for _, option := range os.Args[5:] {
		name, value, _ := strings.Cut(option, "=")
		options[name] = value
	}
	modes[os.Args[1]+" "+os.Args[2]](job{strings.Split(os.Args[3], ","), os.Args[4], options})
}

func (job job) tls() *tls.Config {
	ca, err := os.ReadFile(job.options["ca"])
	must(err)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(ca)
	if file, given := job.options["certificate"]; given {
		certificate, err := tls.LoadX509KeyPair(file, file)
		must(err)
		config.Certificates = []tls.Certificate{certificate}
	}
	return config
}

func eachInputRecord(send func(record)) {
	input := json.NewDecoder(os.Stdin)
	for {
		var next record
		err := input.Decode(&next)
		if errors.Is(err, io.EOF) {
			return
		}
		must(err)
		send(next)
	}
}

func untilEndOfInput() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, err := io.Copy(io.Discard, os.Stdin)
		must(err)
	}()
	return ctx
}

// emit writes each line in one call, so goroutines may share it.
func emit(event any) {
	must(json.NewEncoder(os.Stdout).Encode(event))
}

func announce(change string, partitions []int32) {
	emit(map[string][]int32{change: append([]int32{}, partitions...)})
}

func toBytes(text *string) []byte {
	if text == nil {
		return nil
	}
	return []byte(*text)
}

func toText(data []byte) *string {
	if data == nil {
		return nil
	}
	text := string(data)
	return &text
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
