# PIPELINE DEFINITION
# Name: lorimer-train-stage
# Description: Start the trainer once there is a batch, and train on each batch, alongside rollout.
# Inputs:
#    image: str
#    round: int
#    run: str
# Outputs:
#    checkpoint: system.Model
components:
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          isOptional: true
      parameters:
        round:
          description: The round, from 1.
          parameterType: NUMBER_INTEGER
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        checkpoint:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-train:
      container:
        args:
        - stage
        - train
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --round={{$.inputs.parameters['round']}}
        - --output=checkpoint={{$.outputs.artifacts['checkpoint'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 2.147483648
          resourceCpuRequest: 250m
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Start the trainer once there is a batch, and train on each batch, alongside
    rollout.
  name: lorimer-train-stage
root:
  dag:
    outputs:
      artifacts:
        checkpoint:
          artifactSelectors:
          - outputArtifactKey: checkpoint
            producerSubtask: train
    tasks:
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            round:
              componentInputParameter: round
            run:
              componentInputParameter: run
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      round:
        description: The round, from 1.
        parameterType: NUMBER_INTEGER
      run:
        description: Where the run is stored, as `start` gave it.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      checkpoint:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-train:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
